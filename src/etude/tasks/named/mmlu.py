"""MMLU: exam questions in 57 subjects (Hendrycks et al. 2021)."""

from typing import ClassVar

from etude.core.records import Row, Split
from etude.tasks.bases.choice import ChoiceTask, letter_at, lettered
from etude.tasks.dataset import Hub


class Mmlu(ChoiceTask):
    name: str = "mmlu"
    columns: ClassVar[tuple[str, ...]] = ("question", "choices", "answer")

    def default_source(self, split: Split) -> Hub:
        return Hub("cais/mmlu", "all", "auxiliary_train" if split == "train" else "test")

    def options(self, row: Row) -> dict[str, str]:
        return lettered(row["choices"])

    def key(self, row: Row) -> str:
        return letter_at(row["answer"])
