from collections.abc import Mapping, Sequence
from typing import Any

from etude.core.randomness import stream
from etude.core.records import Group, Problem
from etude.curricula.curriculum import Curriculum


class Shuffle(Curriculum):
    """Every problem once an epoch, in a new random order each time."""

    name: str = "shuffle"

    def build(self, problems: Sequence[Problem], seed: int) -> "ShuffleSelector":
        return ShuffleSelector(len(problems), seed)


class ShuffleSelector:
    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._seed = seed
        self._drawn = 0
        self._shuffle(epoch=0)

    def draw(self, count: int, step: int) -> list[int]:
        return [self._next() for _ in range(count)]

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._drawn = state["drawn"]

    def _next(self) -> int:
        epoch, place = divmod(self._drawn, self._size)
        if epoch != self._epoch:
            self._shuffle(epoch)
        self._drawn += 1
        return int(self._order[place])

    def _shuffle(self, epoch: int) -> None:
        self._epoch = epoch
        self._order = stream(self._seed, "shuffle", epoch).permutation(self._size)
