"""The run folder: its settings, logs and checkpoints."""
