"""`Selector`, the part of a curriculum that chooses problems during a run, and what selectors are built from."""

import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etude.core.errors import EtudeError
from etude.core.randomness import derive_seed
from etude.core.records import Group

NOTHING_LEFT = (
    "The curriculum has no problem left to draw: the model has solved them all, and curriculum.retire took them out. "
    "Train on harder problems, or without curriculum.retire."
)


class Selector(ABC):
    """Chooses problems by their places in the training split. It sees neither the policy nor the objective."""

    @abstractmethod
    def draw(self, count: int, step: int) -> list[int]:
        """The next `count` problems. Earlier ones may not have been observed yet."""

    @abstractmethod
    def exclude(self, index: int) -> None:
        """Never draws this problem again. It is not state: on resuming, exclusions are made again before loading."""

    def observe(self, step: int, groups: Sequence[Group]) -> None:  # noqa: B027
        """Sees all of a step's groups with their advantages, those that a filter dropped too."""

    def metrics(self) -> dict[str, float]:
        """Figures about the step last observed."""
        return {}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Epochs(Selector):
    """Every problem once an epoch, in the order that `order` gives for that epoch."""

    def __init__(self, size: int, order: Callable[[int], Sequence[int]]) -> None:
        self._size = size
        self._order = functools.lru_cache(maxsize=1)(order)
        self._drawn = 0
        """Counts the places passed, those of excluded problems too."""
        self._excluded: set[int] = set()

    def draw(self, count: int, step: int) -> list[int]:
        if len(self._excluded) == self._size:
            raise EtudeError(NOTHING_LEFT)
        chosen: list[int] = []
        while len(chosen) < count:
            epoch, place = divmod(self._drawn, self._size)
            self._drawn += 1
            if (index := self._order(epoch)[place]) not in self._excluded:
                chosen.append(index)
        return chosen

    def exclude(self, index: int) -> None:
        self._excluded.add(index)

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._drawn = state["drawn"]


def uniform(seed: int, *place: int | str) -> float:
    """One number in [0, 1), at a tenth of the cost of opening a stream."""
    return (derive_seed(seed, *place) >> 10) / 2**53


class WeightTree:
    """A sum tree, for weighted choice in logarithmic time.

    A node is recomputed from its two children and never adjusted, so that rounding cannot depend on history.
    """

    def __init__(self, weights: NDArray[np.float64]) -> None:
        self._leaves = 1 << max(len(weights) - 1, 0).bit_length()
        levels = [np.pad(weights, (0, self._leaves - len(weights)))]
        while len(levels[0]) > 1:
            levels.insert(0, levels[0][::2] + levels[0][1::2])
        self._sums = array("d", np.concatenate([[0.0], *levels]).tobytes())

    @property
    def total(self) -> float:
        return self._sums[1]

    def __getitem__(self, place: int) -> float:
        return self._sums[self._leaves + place]

    def remove(self, place: int) -> None:
        sums, node = self._sums, self._leaves + place
        sums[node] = 0.0
        while node := node // 2:
            sums[node] = sums[2 * node] + sums[2 * node + 1]

    def find(self, share: float) -> int:
        """The place at which the running sum passes this share of the total. It is never one of weight 0."""
        sums, leaves, node, rest = self._sums, self._leaves, 1, share * self.total
        while node < leaves:
            node *= 2
            if rest >= sums[node] and sums[node + 1]:
                rest -= sums[node]
                node += 1
        return node - leaves
