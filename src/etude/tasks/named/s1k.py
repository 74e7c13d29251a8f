"""s1K: a thousand hard questions with a model's long reasoning, for supervised training (Muennighoff et al. 2025)."""

from typing import ClassVar

from etude.core.records import Row, Split
from etude.tasks.bases.maths import MathsTask
from etude.tasks.bases.tagged import tagged
from etude.tasks.dataset import Hub
from etude.tasks.verifiers.answers import last_box


class S1k(MathsTask):
    """Many references are proofs, which no answer equals, and some of the reasoning ends in a wrong result."""

    name: str = "s1k"
    columns: ClassVar[tuple[str, ...]] = ("question",)

    def default_source(self, split: Split) -> Hub | None:
        return Hub("simplescaling/s1K") if split == "train" else None

    def keep(self, row: Row, split: Split) -> bool:
        return True  # A proof is no readable gold, and still teaches.

    def check_row(self, row: Row) -> None:
        self.solution(row)

    def gold(self, row: Row) -> str:
        reference = str(row.get("solution") or "")
        return last_box(reference) or reference

    def solution(self, row: Row) -> str:
        match row:
            case {"thinking_trajectories": [str(reasoning), *_], "attempt": str(attempt)}:
                return tagged(attempt, reasoning)
            case {"deepseek_thinking_trajectory": str(reasoning), "deepseek_attempt": str(attempt)}:  # s1K-1.1
                return tagged(attempt, reasoning)
        raise ValueError("the row needs 'thinking_trajectories', a list of texts, and an 'attempt'.")
