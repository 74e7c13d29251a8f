"""Reads the files of a model on the hub or in a folder, without running any of its code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from peft import PeftConfig
from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from etude.core.errors import EtudeError

MOST_STACKED_ADAPTERS = 64
ADAPTATION_FILE = "block_diffusion.json"
"""Beside an adapter that turned its autoregressive base into a diffusion model."""


class UnloadableError(EtudeError):
    pass


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    config: PeftConfig
    weights: str
    block_size: int | None
    """Of the diffusion model that it makes of an autoregressive base."""


def unstack(name: str) -> tuple[str, list[SavedAdapter]]:
    """The base model under `name`, and the adapters on it from the bottom up."""
    stack: list[SavedAdapter] = []
    while True:
        with reading(name):
            if Path(name).is_absolute() and not Path(name).is_dir():
                raise EtudeError("it is not a folder. Give a model's folder, a run or a hub id.")
            if not find_file(name, "adapter_config.json"):
                return name, stack
            if len(stack) == MOST_STACKED_ADAPTERS:
                raise EtudeError(f"it rests on itself, or on over {MOST_STACKED_ADAPTERS} other adapters.")
            if not (weights := find_file(name, "adapter_model.safetensors")):
                raise EtudeError("it has no adapter_model.safetensors. Only safetensors are read.")
            config = PeftConfig.from_pretrained(name)
            stack.insert(0, SavedAdapter(name, config, weights, read_json(name, ADAPTATION_FILE).get("block_size")))
        base = str(config.base_model_name_or_path)
        # A run that started from another run keeps that model inside itself, and names it relatively.
        name = str(Path(name, base).resolve()) if base.startswith(".") and Path(name, base).is_dir() else base


def load_config(name: str) -> dict[str, Any]:
    with reading(name):
        if config := read_json(name, "config.json"):
            return config
        raise EtudeError("it has no config.json, and it is not a run.")


def find_file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def read_json(name: str, file: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    if (path := find_file(name, file)) is None:
        return {}
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise EtudeError(f"its {file} is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise EtudeError(f"its {file} is not a JSON object.")
    return content


def quieten_transformers() -> None:
    transformers.logging.set_verbosity_error()
    # Its bars for reading and writing weights would tear the display. The hub's download bars stay.
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the model in whatever goes wrong."""
    quieten_transformers()
    try:
        yield
    except UnloadableError:
        raise
    except (EtudeError, OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnloadableError(f"The model '{name}' cannot be loaded: {cause}") from error
