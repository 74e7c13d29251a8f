"""The built-in tasks. A recipe finds each class by its `name`."""
