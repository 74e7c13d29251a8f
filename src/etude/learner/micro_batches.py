"""Cuts work into passes that fit a budget of tokens."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from etude.core.records import Tokens
from etude.core.views import View

Item = TypeVar("Item")

CPU_BUDGET, ACCELERATOR_BUDGET = 1024, 8192


@dataclass
class _Load:
    """The tokens that a pass computes: each prompt once if prompts are shared, and padded rows otherwise."""

    shares_prompts: bool
    prompts: set[Tokens] = field(default_factory=set)
    rows: int = 0
    longest: int = 0
    packed: int = 0

    def add(self, views: Iterable[View]) -> None:
        for view in views:
            self.packed += len(view.tokens) + (0 if view.prompt in self.prompts else len(view.prompt))
            self.prompts.add(view.prompt)
            self.rows += 1
            self.longest = max(self.longest, len(view.prompt) + len(view.tokens))

    def with_also(self, views: Iterable[View]) -> int:
        trial = _Load(self.shares_prompts, set(self.prompts), self.rows, self.longest, self.packed)
        trial.add(views)
        return trial.packed if self.shares_prompts else trial.rows * trial.longest


def size(views: Iterable[View], shares_prompts: bool) -> int:
    """The tokens that one pass over `views` computes."""
    return _Load(shares_prompts).with_also(views)


def default_budget(views: Iterable[View], device_type: str) -> int:
    """Enough to keep the device busy, and to leave even the longest prompt room for completions that share it."""
    longest_prompt = max((len(view.prompt) for view in views), default=0)
    return max(CPU_BUDGET if device_type == "cpu" else ACCELERATOR_BUDGET, 2 * longest_prompt)


def cut(
    items: Iterable[Item], views_of: Callable[[Item], Sequence[View]], budget: int, shares_prompts: bool
) -> Iterator[list[Item]]:
    """Batches of items, in order. Those with one prompt stay together if they fit. One that is over goes alone."""
    batch: list[Item] = []
    load = _Load(shares_prompts)
    for _, run in itertools.groupby(items, key=lambda item: views_of(item)[0].prompt):
        together = list(run)
        fits = size((view for item in together for view in views_of(item)), shares_prompts) <= budget
        for unit in [together] if fits else [[item] for item in together]:
            views = [view for item in unit for view in views_of(item)]
            if batch and load.with_also(views) > budget:
                yield batch
                batch, load = [], _Load(shares_prompts)
            batch += unit
            load.add(views)
    if batch:
        yield batch
