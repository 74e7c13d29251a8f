"""A rolling checksum: two domains that a model learns from random weights, and that want different block sizes."""

import itertools
import random
from collections.abc import Hashable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from etude.core.records import Row, Split, Verdict
from etude.tasks.dataset import DatasetTask
from etude.tasks.tagged import Generator, split_of
from etude.verifiers.answers import unmarked_reply


class DigitsGenerator(Generator):
    links: Annotated[int, Field(ge=1, le=64)] = 4
    """How many digits follow the first."""
    largest: Annotated[int, Field(ge=1, le=9)] = 3
    """The largest of those."""

    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row] | None:
        digits = str(rng.randrange(10)) + "".join(str(rng.randint(0, self.largest)) for _ in range(self.links))
        return (digits, {"digits": digits}) if split_of(digits, one_in=5) == split else None


class Checksum(DatasetTask):
    """Each value is easy given the one before it, and hard without. A plain sum would not be: models add in one pass.

    Forward, `8>1>3>2` is answered by `5|8|6`, and small blocks give each value a pass of its own. Backward, `2<3<1<8`
    is answered by `6 8 5`, so the first block must reach the last value. `|` ends a step that needs nothing after it.
    """

    name: str = "checksum"
    columns: ClassVar[tuple[str, ...]] = ("digits",)
    instruction: ClassVar[str] = (
        "Follow the arrows. At each, triple your value, add the digit that it points to and keep the last digit. "
        "Write only the value at each arrow, from the leftmost arrow to the rightmost."
    )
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
        return ("|" if self.direction == "forward" else " ").join(self._values(row))

    def grade(self, completion: str, row: Row) -> Verdict:
        values, given = self._values(row), list(filter(str.isdecimal, unmarked_reply(completion)))
        right = sum(one == other for one, other in zip(given, values, strict=False))
        return Verdict(given == values, float(given == values), {"partial": right / max(len(values), len(given))})

    def _values(self, row: Row) -> list[str]:
        _, *values = itertools.accumulate(map(int, row["digits"]), lambda value, digit: (3 * value + digit) % 10)
        return list(map(str, values if self.direction == "forward" else values[::-1]))
