"""The base of tasks that the maths verifier judges."""

from typing import ClassVar

from etude.core.cells import require
from etude.core.records import Row, Split, Verdict
from etude.tasks.bases.tagged import TaggedTask, ask_for
from etude.tasks.verifiers import maths


class MathsTask(TaggedTask):
    columns: ClassVar[tuple[str, ...]] = ("problem",)
    instruction: ClassVar[str] = ask_for("the exact result, in \\boxed{},")

    def gold(self, row: Row) -> str:
        require(row, ["answer"])
        return str(row["answer"])

    def keep(self, row: Row, split: Split) -> bool:
        """Refuses an unreadable gold in a source that the user named. In the task's own it gives broken verdicts."""
        if isinstance(getattr(self, split), str):
            maths.read_gold(self.gold(row))
        return True

    def check_row(self, row: Row) -> None:
        if not isinstance(row[self.columns[0]], str):
            raise ValueError(f"'{self.columns[0]}' must be text. For chat prompts, use the custom task.")
        self.gold(row)

    def question(self, row: Row) -> str:
        return str(row.get(self.columns[0], ""))

    def assess(self, completion: str, row: Row) -> Verdict:
        return Verdict.of(maths.is_correct(completion, self.gold(row), self.question(row)))
