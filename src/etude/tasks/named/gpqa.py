"""GPQA: graduate-level science questions (Rein et al. 2023). Its authors ask that they be kept off the web."""

import random
from typing import ClassVar

from etude.core.records import Row, Split
from etude.tasks.bases.choice import ChoiceTask, letter_at, lettered
from etude.tasks.dataset import Hub

_ANSWERS = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")


class Gpqa(ChoiceTask):
    name: str = "gpqa"
    columns: ClassVar[tuple[str, ...]] = ("Question", *_ANSWERS)
    confidential: ClassVar[bool] = True

    def default_source(self, split: Split) -> Hub | None:
        return Hub("Idavidrein/gpqa", "gpqa_main") if split == "test" else None

    def prepare(self, row: Row, number: int) -> Row:
        return {"row_number": number, **row}

    def stem(self, row: Row) -> str:
        return str(row["Question"]).strip()

    def options(self, row: Row) -> dict[str, str]:
        return lettered([str(row[column]).strip() for column in _order(row)])

    def key(self, row: Row) -> str:
        return letter_at(_order(row).index(_ANSWERS[0]))


def _order(row: Row) -> list[str]:
    """The answers as the Block-R1 benchmark shuffles them. A row that comes alone is the first of its file."""
    order = list(_ANSWERS)
    random.Random(int(row.get("row_number", 0))).shuffle(order)
    return order
