"""The built-in curricula. A recipe finds each class by its `name`."""
