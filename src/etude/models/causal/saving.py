"""Saves a transformers model in parts, where `save_pretrained` would need all its weights at once."""

import copy
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from etude.models import compat
from etude.models.weight_files import stored_tensors

LAYOUT_FILE = "layout.json"
"""Shards hold the weights as the module does. This says which of transformers' conversions gave them that form."""


def mend_generation_config(model: Any) -> None:
    """transformers loads, but refuses to save, generation defaults that contradict each other."""
    defaults = model.generation_config
    try:
        defaults.validate(strict=True)
    except ValueError:
        tokens = {name: getattr(defaults, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = GenerationConfig(**tokens)


def save_config(model: Any, folder: Path, dtype: torch.dtype, for_shards: bool) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    config.save_pretrained(folder)
    mend_generation_config(model)
    model.generation_config.save_pretrained(folder)
    if for_shards:
        used = compat.weight_conversions(model)
        (folder / LAYOUT_FILE).write_text(json.dumps({"conversions": used and list(map(_identity, used))}))


def restore_layout(model: Any, shards: Path) -> None:
    """Has a model that was read from shards save, and refit servers, in the layout that it first came in."""
    used = json.loads((shards / LAYOUT_FILE).read_bytes())["conversions"]
    known = get_model_conversion_mapping(model)
    compat.set_weight_conversions(model, used and [each for each in known if _identity(each) in used])


def saved_weights(model: Any, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    for _, names in itertools.groupby(stored_tensors(model), _neighbourhood):
        yield from revert_weight_conversion(model, {name: read(name) for name in names}).items()


def _neighbourhood(name: str) -> str:
    """Sibling layers are converted together, since a file may hold them as one. A stack of experts is large enough."""
    return name.rsplit(".", 2)[0] if name.endswith((".weight", ".bias")) else name


def _identity(conversion: Any) -> list[str]:
    return [getattr(conversion, "scope_prefix", None) or "", *conversion.source_patterns]
