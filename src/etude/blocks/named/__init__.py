"""The built-in block schedules, which a recipe selects by name."""
