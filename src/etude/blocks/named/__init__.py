"""One module per block schedule, named as in a recipe."""
