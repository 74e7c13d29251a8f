"""KodCode: synthetic Python problems, each with a pytest module (Xu et al. 2025; CC BY-NC 4.0)."""

from typing import ClassVar

from etude.core.cells import text_in
from etude.core.records import Row, Split
from etude.tasks.bases.coding import CodeTask, fenced
from etude.tasks.dataset import Hub
from etude.tasks.verifiers.code import Tally, run_tests

_MIN_ASSERTS = 3
_HELD_OUT = 500


class KodCode(CodeTask):
    """The hub has one split. As in Block-R1, rows with under 3 asserts are dropped and the last 500 are held out."""

    name: str = "kodcode"
    columns: ClassVar[tuple[str, ...]] = ("question", "test")
    code_columns: ClassVar[tuple[str, ...]] = ("test", "solution")

    def default_source(self, split: Split) -> Hub:
        return Hub("KodCode/KodCode-Light-RL-10K", split="train")

    def keep(self, row: Row, split: Split) -> bool:
        if not self.is_undivided(split):
            return True
        return sum(line.lstrip().startswith("assert") for line in row["test"].splitlines()) >= _MIN_ASSERTS

    def choose(self, count: int, split: Split) -> range | None:
        if not self.is_undivided(split) or count <= _HELD_OUT:
            return None
        return range(count - _HELD_OUT) if split == "train" else range(count - _HELD_OUT, count)

    def question(self, row: Row) -> str:
        # `test_info` also lists the reference solution's private helpers.
        tested = [info for info in row.get("test_info") or () if info["function_name"] in row["test"]]
        signatures = [f"`{info['function_name']}{info['parameter_list']}`" for info in tested]
        naming = f"\n\nUse these names and parameters: {', '.join(signatures)}." if signatures else ""
        return f"{row['question']}{naming}"

    def solution(self, row: Row) -> str | None:
        return fenced(code) if (code := text_in(row, "solution")) else None

    def run(self, code: str, row: Row) -> Tally:
        return run_tests(self.sandbox, code, row["test"])
