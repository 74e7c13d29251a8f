"""Curricula that draw every problem once an epoch: shuffled, in the order of the rows, or in MLPerf's staged order."""

import math
import random
from collections import Counter, deque
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from etude.core.errors import EtudeError
from etude.core.randomness import stream
from etude.core.records import Problem, Row
from etude.core.settings import Settings
from etude.curricula.curriculum import Curriculum
from etude.curricula.selector import Epochs
from etude.data.cells import as_count, value_at

BATCH = 16
QUOTAS = {"warmup": (6, 8, 2), "core": (4, 8, 4), "hardening": (2, 8, 6)}
"""Easy, medium and hard rows in a batch of each phase."""
_MOST_LINES = 20


class Shuffle(Curriculum):
    """Every problem once an epoch, in a new random order each time."""

    name: str = "shuffle"

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> Epochs:
        return Epochs(len(problems), lambda epoch: stream(seed, "shuffle", epoch).permutation(len(problems)).data)


class Item(NamedTuple):
    """A row to be ordered. Items sort from easiest to hardest."""

    difficulty: float
    tie_breaker: float
    id: str
    group: str
    place: int


class StagedOrder(Settings):
    """MLPerf's curriculum-v2: batches that lean from easy to hard, twice over, each spread across the rows' groups.

    `StagedOrder(pass_rates=...).order(rows)` gives the places of `rows` in training order.
    """

    pass_rates: dict[str, Annotated[float, Field(ge=0, le=1)]]
    """The starting model's pass rate in each group."""
    id_column: str = "instance_id"
    group_column: str = "repo"
    lines_column: str = "changed_lines"
    """How many lines the fix changes outside tests. Column names are dot paths."""
    cycles: int = Field(2, ge=1)
    seed: int = 20260710

    def order(self, rows: Sequence[Row]) -> list[int]:
        generator = random.Random(self.seed)  # the benchmark's own, so that its order is reproduced
        items = sorted(self.items(rows, generator))
        phases = self.phases(len(items))
        levels = [_Level(part) for part in _cut(items)]
        cap = group_cap(items)
        order: list[int] = []
        for phase in phases:
            batch, taken = [], Counter[str]()
            for level, quota in zip(levels, QUOTAS[phase], strict=True):
                for _ in range(quota):
                    item = level.take(taken, cap)
                    taken[item.group] += 1
                    batch.append(item.place)
            generator.shuffle(batch)
            order += batch
        used = set(order)
        return order + [item.place for item in items if item.place not in used]

    def items(self, rows: Sequence[Row], generator: random.Random) -> list[Item]:
        items = []
        for place, row in enumerate(rows):
            name, group, lines = (
                _cell(row, place, column) for column in (self.id_column, self.group_column, self.lines_column)
            )
            if group not in self.pass_rates:
                raise EtudeError(f"pass_rates has no rate for the group '{group}', of row {place + 1}. Add one.")
            if (count := as_count(lines)) is None:
                raise EtudeError(f"Row {place + 1}: '{self.lines_column}' must be a count, not {lines!r:.40}.")
            size = min(count, _MOST_LINES) / _MOST_LINES
            items.append(
                Item(0.75 * (1 - self.pass_rates[group]) + 0.25 * size, generator.random(), name, group, place)
            )
        return items

    def phases(self, rows: int) -> list[str]:
        """Each whole batch's phase."""
        each, extra = divmod(rows // BATCH, self.cycles)
        if not each:
            raise EtudeError(f"{self.cycles} cycles need {self.cycles * BATCH} rows or more, and there are {rows}.")
        phases = []
        for batches in (each + (cycle < extra) for cycle in range(self.cycles)):
            edge = round(0.2 * batches)
            phases += ["warmup"] * edge + ["core"] * (batches - 2 * edge) + ["hardening"] * edge
        return phases


class FixedOrder(Curriculum):
    """The same order in every epoch: the file's, or MLPerf's curriculum-v2."""

    name: str = "fixed"
    staged: StagedOrder | None = None

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> Epochs:
        order = self.staged.order([problem.row for problem in problems]) if self.staged else range(len(problems))
        return Epochs(len(problems), lambda epoch: order)


def group_cap(items: Sequence[Item]) -> int:
    """The most rows of one group in a batch, while other groups have rows to give."""
    return max(3, math.ceil(max(Counter(item.group for item in items).values()) / (len(items) // BATCH)))


def _cell(row: Row, place: int, column: str) -> str:
    if (value := value_at(row, column)) is None:
        raise EtudeError(f"Row {place + 1} has no '{column}' to be ordered by. Its columns are: {list(row)[:30]}.")
    return str(value)


def _cut(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Easy, medium and hard: a quarter, a half and a quarter, rounded by largest remainder."""
    shares = [len(items) / 4, len(items) / 2, len(items) / 4]
    sizes = [int(share) for share in shares]
    for level in sorted((1, 0, 2), key=lambda level: sizes[level] - shares[level])[: len(items) - sum(sizes)]:
        sizes[level] += 1
    easy, medium, _ = sizes
    return [items[:easy], items[easy : easy + medium], items[easy + medium :]]


class _Level:
    """The unused items of one level of difficulty, by group."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._sizes = Counter(item.group for item in items)
        self._unused = {group: deque[Item]() for group in self._sizes}
        for item in sorted(items, key=lambda item: (item.tie_breaker, item.id)):
            self._unused[item.group].append(item)

    def take(self, in_batch: Counter[str], cap: int) -> Item:
        """The next item of the group that has so far given the least share of its own."""

        def priority(group: str) -> tuple[bool, float, int, float, str]:
            unused, size = self._unused[group], self._sizes[group]
            used = (size - len(unused)) / size
            return in_batch[group] >= cap, used, in_batch[group], unused[0].tie_breaker, unused[0].id

        return self._unused[min((group for group, unused in self._unused.items() if unused), key=priority)].popleft()
