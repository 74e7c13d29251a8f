"""Packs an update's terms into micro-batches that fit in memory."""

import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from etude.core.errors import EtudeError
from etude.core.records import Tokens
from etude.core.views import View
from etude.models.hardware import is_out_of_memory
from etude.models.policy import Policy

Item = TypeVar("Item")
Result = TypeVar("Result")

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


def pass_tokens(views: Iterable[View], shares_prompts: bool) -> int:
    """The tokens that one pass over `views` computes."""
    return _Load(shares_prompts).with_also(views)


def default_budget(views: Iterable[View], device_type: str) -> int:
    """Enough tokens to keep the device busy, and to fit the longest prompt with some completions that share it."""
    longest_prompt = max((len(view.prompt) for view in views), default=0)
    return max(CPU_BUDGET if device_type == "cpu" else ACCELERATOR_BUDGET, 2 * longest_prompt)


def pack(items: Sequence[Sequence[View]], budget: int, shares_prompts: bool) -> Iterator[list[int]]:
    """Micro-batches of up to `budget` tokens, as places in `items`. Items with one prompt stay together if they fit.

    An item that exceeds the budget gets a micro-batch of its own.
    """
    batch: list[int] = []
    load = _Load(shares_prompts)
    for _, run in itertools.groupby(range(len(items)), key=lambda place: items[place][0].prompt):
        for part in _cut({place: items[place] for place in run}, budget, shares_prompts):
            views = [view for place in part for view in items[place]]
            if batch and load.with_also(views) > budget:
                yield batch
                batch, load = [], _Load(shares_prompts)
            batch += part
            load.add(views)
    if batch:
        yield batch


def _cut(items: Mapping[int, Sequence[View]], budget: int, shares_prompts: bool) -> list[list[int]]:
    """Cuts one prompt's items into few parts that fit, since each part computes the prompt again.

    The longest goes first, into the first part with room. Rows of like length then meet, and need little padding.
    """
    parts: list[tuple[list[int], _Load]] = []
    for place in sorted(items, key=lambda place: -pass_tokens(items[place], shares_prompts)):
        part = next((part for part in parts if part[1].with_also(items[place]) <= budget), None)
        if part is None:
            parts.append(part := ([], _Load(shares_prompts)))
        part[0].append(place)
        part[1].add(items[place])
    return [sorted(places) for places, _ in parts]


class MicroBatcher:
    """Runs work in micro-batches, and makes them smaller if the memory runs out."""

    def __init__(self, policy: Policy, budget: int | None, warn: Callable[[str], None]) -> None:
        self._policy, self._budget, self._warn = policy, budget, warn
        self._ceiling = sys.maxsize
        """Half the tokens of the smallest pass that did not fit. It is not saved, since it is this machine's."""

    def run(
        self,
        work: Callable[[list[Item]], Sequence[Result]],
        items: Sequence[Item],
        views_of: Callable[[Item], Sequence[View]],
        idle: Item,
    ) -> list[Result]:
        """Each item's result, from `work` on micro-batches of them. The weights must hold no gradient yet.

        A backward pass that fails has added to some gradients and not to others. So they are all dropped and the items
        begun again, which needs no second copy of the gradient, and happens once for each halving.
        """
        views = list(map(views_of, items))
        while True:
            results: dict[int, Result] = {}
            for places in self._batches(views):
                batch = [items[place] for place in places] or [idle]
                try:
                    results |= zip(places, work(batch), strict=bool(places))
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._shrink(len(batch), [view for item in batch for view in views_of(item)])
                    break
            else:
                return [results[place] for place in range(len(items))]
            self._policy.network.module.zero_grad()
            gc.collect()  # the traceback's frames hold the failed pass's activations

    def _batches(self, items: Sequence[Sequence[View]]) -> list[list[int]]:
        """With sharded weights, a process with fewer micro-batches adds empty ones, as others need its shards."""
        policy = self._policy
        budget = self._budget or default_budget(itertools.chain(*items), policy.device.type)
        batches = list(pack(items, min(budget, self._ceiling), policy.network.shares_prompts))
        most = max(policy.ranks.gather(len(batches))) if policy.sharding else 0
        return batches + [[]] * (most - len(batches))

    def _shrink(self, items: int, views: Sequence[View]) -> None:
        tokens = pass_tokens(views, self._policy.network.shares_prompts)
        fault = f"A training pass of {tokens} tokens ran out of memory"
        if items == 1:
            raise EtudeError(
                f"{fault}, and the objective cannot cut it further. If model.activation_checkpointing is not yet true, "
                "set it, and the run resumes from its last checkpoint. Otherwise start one with a lower "
                "sampling.max_tokens, model.context or group_size."
            )
        if self._policy.sharding:
            raise EtudeError(
                f"{fault}, and a process with a slice of the model cannot try again alone. Set "
                f"micro_batch_tokens={tokens // 2} or model.activation_checkpointing=true, and the run resumes from "
                "its last checkpoint."
            )
        self._ceiling = tokens // 2
        self._warn(f"{fault}. Going on as with micro_batch_tokens={self._ceiling}, which gives the same gradient.")
