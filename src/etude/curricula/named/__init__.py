"""One module per curriculum, named as in a recipe."""
