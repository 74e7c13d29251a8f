"""Finds a model's weights, and the settings that its run stored for sampling. None of the run's code is imported."""

from pathlib import Path
from typing import Any

from etude.blocks.schedule import Schedule
from etude.core.decoding import TRUNCATION_KEYS
from etude.core.errors import EtudeError, nearest
from etude.data.paths import anchor_source
from etude.runs.checkpoints import is_checkpoint
from etude.runs.run import RunFolder, locate_model

RUNS = Path("runs")
_PROMPTING = ("chat", "chat_options", "context", "quantise", "tool_format", "describe_tools")
_RANDOMNESS = ("temperature", *TRUNCATION_KEYS)


def model_table(model: str | Path, checkpoint: str | int | None = None) -> dict[str, Any]:
    """The settings that open a hub id or a folder; for a run or a checkpoint, also how it was prompted and decoded."""
    if (path := Path(model).expanduser()).parent.name == RUNS.name and not path.exists():  # or it reads as a hub id
        runs = [str(run) for run in path.parent.glob("*/") if RunFolder(run).exists]
        hint = f"Did you mean '{match}'?" if (match := nearest(str(path), runs)) else "`etude train` makes one."
        raise EtudeError(f"There is no run {model}. {hint}")
    name = locate_model(anchor_source(model), checkpoint)
    config = run.config() if (run := run_of(name)) else {}
    return {
        "model": {key: value for key, value in config.get("model", {}).items() if key in _PROMPTING} | {"name": name},
        "sampling": {key: value for key, value in config.get("sampling", {}).items() if key not in _RANDOMNESS},
        "blocks": blocks if (blocks := config.get("blocks", {})).get("name") in Schedule.names() else {},
    }


def run_of(model: str) -> RunFolder | None:
    """The run that holds `model` as one of its checkpoints."""
    run = RunFolder(Path(model).parent.parent)
    return run if is_checkpoint(model) and run.exists else None
