"""What the workers of `reasoning_gym.py` run. No other process imports the package."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from reasoning_gym.factory import DATASETS, create_dataset

from etude.core.errors import suggest


def generate(name: str, config: Mapping[str, Any], seed: int, size: int) -> list[dict[str, Any]] | str:
    """The entries, or why there are none."""
    names = DATASETS.keys() - {"composite"}  # It would hide from `is_inert` which scorer reads an answer.
    if name not in names:
        return f"reasoning-gym has no data set '{name}'. {suggest(name, names)}"
    keys = {field.name for field in dataclasses.fields(DATASETS[name][1])} - {"seed", "size"}
    if unknown := sorted(config.keys() - keys):
        return f"{name} has no setting '{unknown[0]}'. {suggest(unknown[0], keys)}"
    try:
        dataset = create_dataset(name, **config, seed=seed, size=size)
    except (AssertionError, TypeError, ValueError) as error:
        return f"{name} refuses its config: {error}"
    entries, fault = [], ""
    for index in range(size):
        try:
            entries.append(dataset[index])
        except Exception as error:  # Some generators give up on an unlucky seed.
            fault = f"{name} makes no problems with its config: {error!r}"
    return entries or fault


def score(name: str, config: str, answer: str, entry: Mapping[str, Any]) -> float:
    dataset = _dataset(name, config)
    try:
        return float(dataset.score_answer(answer, entry))
    except Exception:  # Some raise on an answer of the wrong shape. A broken verdict would let the policy dodge a 0.
        return 0.0


@functools.cache
def _dataset(name: str, config: str) -> Any:
    return create_dataset(name, **json.loads(config), seed=0, size=1)
