"""Comparisons of whole splits."""

import hashlib
from collections.abc import Sequence

import numpy as np

from etude.core.records import Problem
from etude.tasks.problems import Problems


def overlap(train: Sequence[Problem], test: Sequence[Problem]) -> list[str]:
    """The ids of the test problems whose prompt is also in training, white space and system messages aside."""
    leaked = np.isin(Problems.of(test).prompts, Problems.of(train).prompts)
    return [test[int(index)].id for index in np.flatnonzero(leaked)]


def fingerprint(problems: Sequence[Problem]) -> str:
    """A short text that changes if any row or prompt does, or their order."""
    indexed = Problems.of(problems)
    state = hashlib.blake2b(indexed.contents.tobytes() + indexed.prompts.tobytes(), digest_size=16)
    # The digests leave out the examples and system prompt, which every problem shares with the first.
    state.update(repr([problem.prompt for problem in indexed[:1]]).encode())
    return state.hexdigest()
