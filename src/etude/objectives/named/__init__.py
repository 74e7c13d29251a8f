"""One module per objective, named as in a recipe."""
