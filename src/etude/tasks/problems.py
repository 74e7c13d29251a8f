"""Lazy sequences of problems. Memory holds a few numbers per row; the rows wait in a temporary file."""

import bisect
import hashlib
import itertools
import os
import pickle
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from etude.core.records import Problem, Prompt, Row, Split
from etude.data.paths import temporary_file

Digests = NDArray[np.uint64]
Indices = NDArray[np.intp]


def digest(value: Any) -> int:
    """64 bits that depend on the value alone, in any process."""
    data = to_json(value, bytes_mode="hex", fallback=lambda other: pickle.dumps(other, 5))
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def prompt_digest(prompt: Prompt) -> int:
    """Equal for prompts that differ only in white space, in a system message, or in being text or a message."""
    if not isinstance(prompt, str):
        prompt = " ".join(str(message.get("content")) for message in prompt if message["role"] != "system")
    return digest(" ".join(prompt.split()))


class RowStore:
    """Rows as they were when read, so that editing a file cannot disturb a run that is using it."""

    def __init__(self) -> None:
        self._file = temporary_file()
        weakref.finalize(self, self._file.raw.close)  # Without flushing, which a full disk would refuse again.
        self._ends = array("Q", [0])

    def append(self, row: Row) -> None:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(row)))

    def __getitem__(self, index: int) -> Row:
        self._file.flush()
        start, end = self._ends[index : index + 2]
        row: Row = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row


@dataclass(frozen=True, eq=False)
class Problems(Sequence[Problem]):
    """Problems that are built when asked for, with digests that compare whole splits without building any."""

    build: Callable[[int], Problem]
    contents: Digests
    """Per problem, a digest of its row."""
    prompts: Digests
    """Per problem, the `prompt_digest` of what it asks, without few-shot examples, or its task's own `identity`."""
    context: int = 0
    """A digest of the few-shot examples and system prompt that the problems share."""

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> "Problems":
        if isinstance(problems, Problems):
            return problems
        pairs = [(digest((p.id, p.row, p.solution)), prompt_digest(p.prompt)) for p in problems]
        contents, prompts = np.array(pairs, np.uint64).reshape(-1, 2).T
        return cls(problems.__getitem__, contents, prompts)

    @classmethod
    def join(cls, parts: Sequence["Problems"]) -> "Problems":
        if not parts:
            return cls.of([])
        starts = [0, *itertools.accumulate(map(len, parts))]

        def build(index: int) -> Problem:
            part = bisect.bisect_right(starts, index) - 1
            return parts[part][index - starts[part]]

        contents, prompts = np.concatenate([p.contents for p in parts]), np.concatenate([p.prompts for p in parts])
        return cls(build, contents, prompts, digest([part.context for part in parts]))

    def take(self, indices: Indices) -> "Problems":
        build = self.build
        return Problems(lambda at: build(int(indices[at])), self.contents[indices], self.prompts[indices], self.context)

    def map(self, change: Callable[[Problem], Problem]) -> "Problems":
        """These problems, each changed as it is built. The digests stay as they are."""
        return replace(self, build=lambda index: change(self.build(index)))

    def sample(self, count: int) -> Indices:
        """Where at most `count` problems are, in order. The choice is as if random, yet depends only on their rows."""
        return np.sort(np.argsort(self.contents, kind="stable")[:count])

    def divided(self, holdout: float, most: int, split: Split) -> "Problems":
        """One side of a division that holds out this share of the distinct prompts, and at most `most`."""
        # Ranked by row, the prompts that are held out stay the same under another template or order of rows.
        ranked = self.prompts[np.argsort(self.contents)]
        firsts = np.sort(np.unique(ranked, return_index=True)[1])
        is_held = np.isin(self.prompts, ranked[firsts[: min(int(holdout * len(firsts)), most)]])
        return self.take(np.flatnonzero(is_held == (split == "test")))

    def __len__(self) -> int:
        return len(self.contents)

    def __iter__(self) -> Iterator[Problem]:
        return map(self.build, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> "Problems": ...
    def __getitem__(self, index: int | slice) -> "Problem | Problems":
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(len(self))))
        return self.build(range(len(self))[index])


def copy_numbers(contents: Digests) -> Indices:
    """For each digest, how many equal ones precede it."""
    order = np.argsort(contents, kind="stable")
    ordered = contents[order]
    copies = np.empty_like(order)
    copies[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return copies


# Comparisons of whole splits.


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
