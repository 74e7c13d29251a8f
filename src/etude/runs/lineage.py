"""Keeps a run whole when the model that it started from belongs to another run, which may prune or lose it."""

import json
import os
import shutil
from pathlib import Path

from etude.data.paths import follow_move
from etude.runs.checkpoints import OPTIMIZER, STATE

ADAPTER_CONFIG = "adapter_config.json"


def is_checkpoint(model: str) -> bool:
    return bool(model) and Path(model, STATE).is_file() and Path(model, OPTIMIZER).is_dir()


def copy_model(source: Path, target: Path) -> None:
    """Copies a checkpoint's model, with any base that it names relatively. Weights are linked where that works."""
    target.mkdir()
    for file in source.iterdir():
        if file.is_file() and file.name != STATE:
            (_link if file.suffix == ".safetensors" else shutil.copyfile)(file, target / file.name)
    if (base := base_of(source)) and base.startswith("."):
        copy_model(source / base, target / "base")
        set_base(target, "./base")
    elif base:
        set_base(target, base)


def base_of(model: Path) -> str | None:
    """The model under an adapter, as the adapter names it, unless it has moved along with the adapter's run."""
    if not (config := model / ADAPTER_CONFIG).is_file():
        return None
    base: str | None = json.loads(config.read_bytes())["base_model_name_or_path"]
    return base and follow_move(base, model)


def set_base(adapter: Path, base: str) -> None:
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": base}, indent=2))


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
