"""Short stories with a question, made here, that a very small model can learn in minutes."""

import re
from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from etude.core.randomness import derive_seed, stream
from etude.core.records import Row, Split, Verdict
from etude.tasks.dataset import DatasetTask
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


class Arithmetic(DatasetTask):
    """One addition or subtraction. No held-out sum is trained on, in any wording or order.

    The answer is the last number of a reply that ended, so a model needs no format before it can start to learn.
    """

    columns: ClassVar[tuple[str, ...]] = ("question", "answer")

    name: str = "arithmetic"
    largest: int = Field(9, ge=6, le=10**9)
    """The largest number in a question."""
    train_size: int = Field(4096, ge=1, le=10**7)
    test_size: int = Field(256, ge=1, le=10**7)

    def default_source(self, split: Split) -> Iterator[Row]:
        random = stream(0, "arithmetic", split)
        for _ in range(self.train_size if split == "train" else self.test_size):
            while True:
                b, a = sorted(random.integers(2, self.largest, size=2, endpoint=True).tolist())
                sign = str(random.choice(list(_STORIES)))
                is_held_out = derive_seed(0, "arithmetic", a, sign, b) % HELD_OUT_ONE_IN == 0
                if a != b and is_held_out == (split == "test"):
                    break
            if sign == "+" and random.random() < 0.5:
                a, b = b, a
            name, other = random.choice(NAMES, 2, replace=False)
            story = str(random.choice(_STORIES[sign]))
            yield {
                "question": story.format(name=name, other=other, things=random.choice(THINGS), a=a, b=b),
                "expression": f"{a} {sign} {b}",
                "answer": str(a + b if sign == "+" else a - b),
            }

    def question(self, row: Row) -> str:
        return str(row["question"])

    def solution(self, row: Row) -> str:
        return f"{row['expression']} = {row['answer']}" if row.get("expression") else str(row["answer"])

    def grade(self, completion: str, row: Row) -> Verdict:
        return Verdict.of(last_number(completion) == str(row["answer"]).strip())


def last_number(completion: str) -> str | None:
    """Of the marked answer, or else of a reply that ended."""
    numbers: list[str] = _NUMBER.findall(find_answer(completion) or unmarked_reply(completion))
    return numbers[-1] if numbers else None


class Lookup(DatasetTask):
    """How many things each of several people has, and a question on one of them.

    No held-out story is trained on, with any names or in any order. The answer is the reply's last number.
    """

    columns: ClassVar[tuple[str, ...]] = ("question", "answer")
    instruction: ClassVar[str] = "Answer in one sentence."

    name: str = "lookup"
    people: int = Field(5, ge=2, le=len(NAMES))
    """In each story."""
    train_size: int = Field(4096, ge=1, le=10**7)
    test_size: int = Field(256, ge=1, le=10**7)

    def default_source(self, split: Split) -> Iterator[Row]:
        random = stream(0, "lookup", split)
        for _ in range(self.train_size if split == "train" else self.test_size):
            while True:
                counts = random.choice(range(2, 100), self.people, replace=False).tolist()
                if (derive_seed(0, "lookup", *sorted(counts)) % HELD_OUT_ONE_IN == 0) == (split == "test"):
                    break
            names, things = random.choice(NAMES, self.people, replace=False), random.choice(THINGS)
            facts = [f"{name} has {count} {things}." for name, count in zip(names, counts, strict=True)]
            asked = random.integers(self.people)
            question = f"{' '.join(facts)} How many {things} does {names[asked]} have?"
            yield {"question": question, "fact": facts[asked], "answer": str(counts[asked])}

    def question(self, row: Row) -> str:
        return str(row["question"])

    def solution(self, row: Row) -> str:
        return str(row.get("fact") or row["answer"])

    def grade(self, completion: str, row: Row) -> Verdict:
        return Verdict.of(last_number(completion) == str(row["answer"]).strip())
