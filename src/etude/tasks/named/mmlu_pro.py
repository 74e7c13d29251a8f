"""MMLU-Pro: harder exam questions with up to ten options (Wang et al. 2024)."""

from typing import ClassVar

from etude.core.records import Row, Split
from etude.tasks.bases.choice import ChoiceTask, letter_at, lettered
from etude.tasks.dataset import Hub


class MmluPro(ChoiceTask):
    name: str = "mmlu_pro"
    columns: ClassVar[tuple[str, ...]] = ("question", "options", "answer")

    def default_source(self, split: Split) -> Hub | None:
        return Hub("TIGER-Lab/MMLU-Pro", split="test") if split == "test" else None

    def options(self, row: Row) -> dict[str, str]:
        return lettered(row["options"])

    def key(self, row: Row) -> str:
        return letter_at(row["answer"])
