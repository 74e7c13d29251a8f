"""A training run: its recipe, its loop, its logs and its checkpoints."""
