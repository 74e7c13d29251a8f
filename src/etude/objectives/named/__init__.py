"""The built-in objectives, which a recipe selects by name."""
