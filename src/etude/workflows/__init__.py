"""Whole jobs: train, evaluate, generate and export."""
