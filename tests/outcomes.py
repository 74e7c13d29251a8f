"""What a run left behind, for comparing runs."""

from pathlib import Path

import safetensors

from etude import Run


def outcome(folder):
    """Everything that a run computed, down to the bytes of its last weights and moments; no timings."""
    run = Run(folder)
    last = max((run.path / "checkpoints").iterdir())
    return {
        "metrics": [{key: value for key, value in step.items() if "second" not in key} for step in run.metrics],
        "evals": run.evals,
        "rollouts": {file.name: file.read_text() for file in (run.path / "rollouts").iterdir()},
        "tensors": {
            str(file.relative_to(run.path)): dict(safetensors.deserialize(file.read_bytes()))
            for file in last.rglob("*.safetensors")
        },
    }


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
