"""Running sums of a few digits: two domains that a model learns from random weights, and that want different blocks."""

import itertools
import random
from collections.abc import Hashable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from etude.core.records import Row, Split, Verdict
from etude.tasks.bases.generated import Generator, split_of
from etude.tasks.dataset import DatasetTask


class DigitsGenerator(Generator):
    sums: Annotated[int, Field(ge=1, le=64)] = 4
    """How many digits are added to the first."""
    largest: Annotated[int, Field(ge=1, le=9)] = 3
    """The largest of those."""

    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row] | None:
        digits = str(rng.randrange(10)) + "".join(str(rng.randint(0, self.largest)) for _ in range(self.sums))
        return (digits, {"digits": digits}) if split_of(digits, one_in=5) == split else None


class RunningSum(DatasetTask):
    """Each sum is one addition away from the one before it, and hard to get without that one.

    Forward, `8>1>3>2` is answered by `9|2|4`, and small blocks give each sum a pass of its own. Backward, `2<3<1<8` is
    answered by `4 2 9`, and the first block must reach the last sum. `|` ends a step that needs nothing after it.
    """

    name: str = "running_sum"
    columns: ClassVar[tuple[str, ...]] = ("digits",)
    instruction: ClassVar[str] = "Add up the digits along the arrows. For each arrow, write its total's last digit."
    partial_metric: ClassVar[str] = "partial"

    direction: Literal["forward", "backward"] = "forward"
    generate: DigitsGenerator = DigitsGenerator()
    """The problems that are made for a split that is given no rows."""

    def default_source(self, split: Split) -> Iterator[Row]:
        return self.generate.rows(split)

    def check_row(self, row: Row) -> None:
        if not (isinstance(row["digits"], str) and row["digits"].isdecimal() and len(row["digits"]) > 1):
            raise ValueError(f"'digits' must be text of two or more digits, not {row['digits']!r:.80}.")

    def question(self, row: Row) -> str:
        return ">".join(row["digits"]) if self.direction == "forward" else "<".join(row["digits"][::-1])

    def solution(self, row: Row) -> str:
        return ("|" if self.direction == "forward" else " ").join(self._sums(row))

    def grade(self, completion: str, row: Row) -> Verdict:
        sums, given = self._sums(row), list(filter(str.isdecimal, completion))
        right = sum(one == other for one, other in zip(given, sums, strict=False))
        return Verdict(given == sums, float(given == sums), {"partial": right / max(len(sums), len(given))})

    def _sums(self, row: Row) -> list[str]:
        sums = [str(total % 10) for total in itertools.accumulate(map(int, row["digits"]))][1:]
        return sums if self.direction == "forward" else sums[::-1]
