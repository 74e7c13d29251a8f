"""Recipes, and finding a component by its name."""
