"""MATH: competition problems (Hendrycks et al. 2021), evaluated on the 500 of Lightman et al. 2023."""

import re

from etude.core.cells import is_blank, text_in
from etude.core.records import Row, Split
from etude.tasks.bases.maths import MathsTask
from etude.tasks.bases.tagged import tagged
from etude.tasks.dataset import Hub
from etude.tasks.verifiers.answers import last_box

_UNBRACED_BOX = re.compile(r"\\boxed (\w+)")


class Math(MathsTask):
    name: str = "math"

    def default_source(self, split: Split) -> Hub:
        return Hub("ankner/math-500" if split == "train" else "HuggingFaceH4/MATH-500", split=split)

    def keep(self, row: Row, split: Split) -> bool:
        """Leaves out a training row whose solution ends in an empty box, rather than refuse the data set for it."""
        has_gold = split == "test" or not is_blank(row.get("answer")) or _result(row) != ""
        return has_gold and super().keep(row, split)

    def check_row(self, row: Row) -> None:
        super().check_row(row)
        text_in(row, "solution")

    def gold(self, row: Row) -> str:
        if not is_blank(row.get("answer")):
            return str(row["answer"])
        if not (result := _result(row)):
            raise ValueError("the row needs an 'answer', or a 'solution' with its result in \\boxed{}.")
        return result

    def solution(self, row: Row) -> str:
        return tagged(f"\\boxed{{{self.gold(row)}}}", text_in(row, "solution"))


def _result(row: Row) -> str | None:
    return last_box(_UNBRACED_BOX.sub(r"\\boxed{\1}", text_in(row, "solution")))
