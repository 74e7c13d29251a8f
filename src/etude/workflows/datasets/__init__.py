"""Data sets made from stored attempts: difficulty maps, and Block-R1's sizes."""
