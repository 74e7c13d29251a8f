"""The folders of runs, evaluations and sweeps: their settings, logs and checkpoints."""
