"""Reading one number out of a few sentences, which a very small model gets wrong and can learn in minutes."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from etude.core.randomness import derive_seed, stream
from etude.core.records import Row, Split, Verdict
from etude.tasks.dataset import DatasetTask
from etude.tasks.named.arithmetic import HELD_OUT_ONE_IN, NAMES, THINGS, last_number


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
