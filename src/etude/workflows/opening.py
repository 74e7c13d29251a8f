"""Opens a model or a run for sampling or export. Its task and objective stay closed, so none of its code runs."""

from pathlib import Path
from typing import Any

from etude.core.paths import anchor_source
from etude.runs.lineage import is_checkpoint
from etude.runs.run import RunFolder, locate_model

CARRIED = {"model": ("chat", "chat_options", "context"), "sampling": ("max_tokens",)}
"""The settings of a run that say how its model is meant to be prompted."""


def model_table(model: str | Path, checkpoint: str | int | None = None) -> dict[str, Any]:
    """The `model` and `sampling` tables for a hub id, a folder, a run or a checkpoint."""
    name = locate_model(anchor_source(model), checkpoint)
    run = RunFolder(Path(name).parent.parent)
    config = run.config() if is_checkpoint(name) and run.exists else {}
    table = {
        section: {key: value for key, value in config.get(section, {}).items() if key in keys}
        for section, keys in CARRIED.items()
    }
    table["model"]["name"] = name
    return table
