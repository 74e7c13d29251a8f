"""One module per task, named as in a recipe."""
