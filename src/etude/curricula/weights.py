"""Weighted choice in logarithmic time."""

from array import array

import numpy as np
from numpy.typing import NDArray

from etude.core.randomness import derive_seed


def uniform(seed: int, *place: int | str) -> float:
    """One number in [0, 1), at a tenth of the cost of opening a stream."""
    return (derive_seed(seed, *place) >> 10) / 2**53


class WeightTree:
    """Each node is the sum of its two children, recomputed and never adjusted: rounding cannot depend on history."""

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
