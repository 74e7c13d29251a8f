"""Builds data sets: difficulty maps, Block-R1 data and repair tasks."""
