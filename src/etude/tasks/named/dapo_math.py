"""DAPO-Math-17k: competition problems with integer answers (Yu et al. 2025), in Open R1's copy without repeats."""

from typing import ClassVar

from etude.core.records import Row, Split
from etude.tasks.bases.maths import MathsTask
from etude.tasks.dataset import Hub


class DapoMath(MathsTask):
    name: str = "dapo_math"
    columns: ClassVar[tuple[str, ...]] = ("prompt", "solution")

    def default_source(self, split: Split) -> Hub | None:
        return Hub("open-r1/DAPO-Math-17k-Processed", "all") if split == "train" else None

    def gold(self, row: Row) -> str:
        return str(row["solution"])  # only the result, despite its name
