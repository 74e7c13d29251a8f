"""Makes the passes over some work, and makes them smaller if the memory runs out."""

import gc
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from etude.core.errors import EtudeError
from etude.core.views import View
from etude.learner.micro_batches import Item, cut, default_budget, size
from etude.models.policy import Policy

Result = TypeVar("Result")

_ALLOCATORS_WORDS = ("DefaultCPUAllocator", "bad_alloc", "out of memory", "ALLOC_FAILED")
"""The CPU, Apple's GPU and CUDA's libraries raise a plain `RuntimeError`."""


def is_out_of_memory(error: BaseException) -> bool:
    is_worded_so = isinstance(error, RuntimeError) and any(words in str(error) for words in _ALLOCATORS_WORDS)
    return is_worded_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Passes:
    def __init__(self, policy: Policy, budget: int | None, warn: Callable[[str], None]) -> None:
        self._policy, self._budget, self._warn = policy, budget, warn
        self._ceiling = sys.maxsize
        """Half the tokens of the smallest pass that did not fit. It is not saved, since it is this machine's."""

    def make(
        self,
        work: Callable[[list[Item]], Sequence[Result]],
        items: Sequence[Item],
        views_of: Callable[[Item], Sequence[View]],
        idle: Item,
    ) -> list[Result]:
        """What `work` gives for all the micro-batches of `items`. The weights must hold no gradient yet.

        A backward pass that fails has added to some gradients and not to others. So they are all dropped and the items
        begun again, which needs no second copy of the gradient, and happens once for each halving.
        """
        while True:
            results: list[Result] = []
            for batch in self._cut(items, views_of, idle):
                try:
                    results += work(batch)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._shrink(len(batch), [view for item in batch for view in views_of(item)])
                    break
            else:
                return results
            self._policy.network.module.zero_grad()
            gc.collect()  # the traceback's frames hold the failed pass's activations

    def _cut(self, items: Sequence[Item], views_of: Callable[[Item], Sequence[View]], idle: Item) -> list[list[Item]]:
        """Where weights are sliced, a process with fewer passes makes idle ones, to lend the others its slices."""
        policy = self._policy
        budget = self._budget or default_budget((view for item in items for view in views_of(item)), policy.device.type)
        batches = list(cut(items, views_of, min(budget, self._ceiling), policy.network.shares_prompts))
        most = max(policy.world.gather(len(batches))) if policy.sharding else 0
        return batches + [[idle]] * (most - len(batches))

    def _shrink(self, items: int, views: Sequence[View]) -> None:
        tokens = size(views, self._policy.network.shares_prompts)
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
