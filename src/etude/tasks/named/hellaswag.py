"""HellaSwag: choose how a scene or a how-to goes on (Zellers et al. 2019)."""

import re
from typing import ClassVar

from etude.core.records import Row, Split
from etude.tasks.bases.choice import ChoiceTask, letter_at, lettered
from etude.tasks.dataset import Hub

_WIKIHOW_MARKER = re.compile(r"\[(?:header|title|step|substeps)\] ?")


class HellaSwag(ChoiceTask):
    name: str = "hellaswag"
    columns: ClassVar[tuple[str, ...]] = ("ctx", "endings", "label")

    def default_source(self, split: Split) -> Hub:
        return Hub("Rowan/hellaswag", split="train" if split == "train" else "validation")  # Its test has no labels.

    def stem(self, row: Row) -> str:
        topic = f"{row['activity_label']}: " if row.get("activity_label") else ""
        return f"How does this most likely go on?\n\n{topic}{_WIKIHOW_MARKER.sub('', row['ctx'])}"

    def options(self, row: Row) -> dict[str, str]:
        return {label: _WIKIHOW_MARKER.sub("", text) for label, text in lettered(row["endings"]).items()}

    def key(self, row: Row) -> str:
        return letter_at(row["label"])
