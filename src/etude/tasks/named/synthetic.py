"""Tasks that make their own problems, and that a very small model can learn in minutes."""

import itertools
import random
import re
from collections.abc import Hashable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from etude.core.randomness import derive_seed, stream
from etude.core.records import Row, Split, Verdict
from etude.tasks.dataset import DatasetTask
from etude.tasks.tagged import Generator, split_of
from etude.verifiers.answers import find_answer, unmarked_reply

NAMES = ("Ada", "Ben", "Chloe", "Dev", "Elena", "Femi", "Gus", "Hana", "Ivan", "Jade", "Kofi", "Lena")
THINGS = ("apples", "books", "coins", "pencils", "shells", "stamps", "marbles", "cards", "plums", "buttons")
_STORIES = {
    "+": (
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "There are {a} {things} in a box. {name} puts in {b} more. How many {things} are in the box now?",
        "{name} has {a} {things} and {other} has {b}. How many {things} do they have together?",
    ),
    "-": (
        "{name} has {a} {things} and gives {b} to {other}. How many {things} does {name} have left?",
        "There are {a} {things} in a box. {name} takes out {b}. How many {things} are left in the box?",
        "{name} had {a} {things} and lost {b}. How many {things} does {name} have left?",
    ),
}
_NUMBER = re.compile(r"(?:(?<![\w ])-|(?<=\s)-)?\d+(?:[.,/]\d+)*")
HELD_OUT_ONE_IN = 4


class StoryTask(DatasetTask):
    """A short story with a question.

    The answer is the last number of the marked answer, or else of a reply that ended, so a model needs no format
    before it can start to learn.
    """

    columns: ClassVar[tuple[str, ...]] = ("question", "answer")

    train_size: int = Field(4096, ge=1, le=10**7)
    test_size: int = Field(256, ge=1, le=10**7)

    def question(self, row: Row) -> str:
        return str(row["question"])

    def grade(self, completion: str, row: Row) -> Verdict:
        numbers = _NUMBER.findall(find_answer(completion) or unmarked_reply(completion))
        return Verdict.of(numbers[-1:] == [str(row["answer"]).strip()])


class Arithmetic(StoryTask):
    """One addition or subtraction. No held-out sum is trained on, in any wording or order."""

    name: str = "arithmetic"
    largest: int = Field(9, ge=6, le=10**9)
    """The largest number in a question."""

    def default_source(self, split: Split) -> Iterator[Row]:
        rng = stream(0, "arithmetic", split)
        for _ in range(self.train_size if split == "train" else self.test_size):
            while True:
                b, a = sorted(rng.integers(2, self.largest, size=2, endpoint=True).tolist())
                sign = str(rng.choice(list(_STORIES)))
                is_held_out = derive_seed(0, "arithmetic", a, sign, b) % HELD_OUT_ONE_IN == 0
                if a != b and is_held_out == (split == "test"):
                    break
            if sign == "+" and rng.random() < 0.5:
                a, b = b, a
            name, other = rng.choice(NAMES, 2, replace=False)
            story = str(rng.choice(_STORIES[sign]))
            yield {
                "question": story.format(name=name, other=other, things=rng.choice(THINGS), a=a, b=b),
                "expression": f"{a} {sign} {b}",
                "answer": str(a + b if sign == "+" else a - b),
            }

    def solution(self, row: Row) -> str:
        return f"{row['expression']} = {row['answer']}" if row.get("expression") else str(row["answer"])


class Lookup(StoryTask):
    """How many things each of several people has, and a question on one of them.

    No held-out story is trained on, with any names or in any order.
    """

    instruction: ClassVar[str] = "Answer in one sentence."

    name: str = "lookup"
    people: int = Field(5, ge=2, le=len(NAMES))
    """In each story."""

    def default_source(self, split: Split) -> Iterator[Row]:
        rng = stream(0, "lookup", split)
        for _ in range(self.train_size if split == "train" else self.test_size):
            while True:
                counts = rng.choice(range(2, 100), self.people, replace=False).tolist()
                if (derive_seed(0, "lookup", *sorted(counts)) % HELD_OUT_ONE_IN == 0) == (split == "test"):
                    break
            names, things = rng.choice(NAMES, self.people, replace=False), rng.choice(THINGS)
            facts = [f"{name} has {count} {things}." for name, count in zip(names, counts, strict=True)]
            asked = rng.integers(self.people)
            question = f"{' '.join(facts)} How many {things} does {names[asked]} have?"
            yield {"question": question, "fact": facts[asked], "answer": str(counts[asked])}

    def solution(self, row: Row) -> str:
        return str(row.get("fact") or row["answer"])


class DigitsGenerator(Generator):
    links: Annotated[int, Field(ge=1, le=64)] = 4
    """How many digits follow the first."""
    largest: Annotated[int, Field(ge=1, le=9)] = 3
    """The largest of those."""

    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row] | None:
        digits = str(rng.randrange(10)) + "".join(str(rng.randint(0, self.largest)) for _ in range(self.links))
        return (digits, {"digits": digits}) if split_of(digits, one_in=5) == split else None


class Checksum(DatasetTask):
    """A rolling checksum: two domains that a model learns from random weights, and that want different block sizes.

    Each value is easy given the one before it, and hard without. A plain sum would not be: models add in one pass.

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
