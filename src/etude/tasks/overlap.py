"""Comparisons of whole splits."""

import hashlib
from collections.abc import Sequence

import numpy as np

from etude.core.records import Problem
from etude.tasks.problems import Problems


def overlap(train: Sequence[Problem], test: Sequence[Problem]) -> list[str]:
    """The ids of the test problems whose prompt is also in training, white space and system messages aside.

    A task's own `identity` takes the prompt's place, unless the problems come as a list.
    Pass what `Task.problems` returned, or slices of it: a list of problems has to be digested again, examples and all.
    """
    if isinstance(train, Problems) != isinstance(test, Problems):
        train, test = list(train), list(test)
    leaked = np.isin(Problems.of(test).prompts, Problems.of(train).prompts)
    return [test[int(index)].id for index in np.flatnonzero(leaked)]


def fingerprint(problems: Sequence[Problem]) -> str:
    """A short text that changes if any row or prompt does, or their order."""
    indexed = Problems.of(problems)
    parts = indexed.contents.tobytes(), indexed.prompts.tobytes(), indexed.context.to_bytes(8)
    return hashlib.blake2b(b"".join(parts), digest_size=16).hexdigest()
