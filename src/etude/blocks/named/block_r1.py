"""The block_r1 schedule: each training row names its own block size."""

from collections.abc import Sequence

from pydantic import Field

from etude.blocks.planner import Choice, Occasion, Planner
from etude.blocks.schedule import Marked, Marking, Schedule
from etude.core.blocks import BlockPlan, Lexicon
from etude.core.records import Problem, Row
from etude.core.wording import counted

ROWS_CHECKED = 2000


class BlockR1(Schedule):
    """Each training row has its own size, chosen beforehand by `etude blocks build` (arXiv:2605.11726)."""

    name: str = "block_r1"
    column: str = "br1_best_block_size"
    size: int = Field(32, ge=1)
    """For a row that has none, and for every row in evaluation."""
    b1: Marking | None = None
    """Makes the size b1's window."""

    def build(self, model: Lexicon, seed: int) -> Planner:
        planner = _Stored(model, self)
        return Marked(planner, self.b1) if self.b1 else planner

    @property
    def only_sets_sizes(self) -> bool:
        return not self.b1

    def warning(self, problems: Sequence[Problem], length: int) -> str | None:
        places = range(0, len(problems), 1 + len(problems) // ROWS_CHECKED)
        if any(self.stored(problems[place].row) for place in places):
            return None
        return (
            f"block_r1 found no size in the column {self.column} of the {counted(len(places), 'training row')} that it "
            "checked. Rows without one all train at blocks.size. `etude blocks build` makes rows that have one."
        )

    def stored(self, row: Row) -> int | None:
        try:
            size = int(float(str(row.get(self.column))))
        except (ValueError, OverflowError):
            return None
        return size if size > 0 else None


class _Stored(Planner):
    def __init__(self, model: Lexicon, settings: BlockR1) -> None:
        super().__init__(model)
        self._settings = settings

    def plan(self, occasion: Occasion) -> list[Choice]:
        size, length = self._settings.size, occasion.length
        if occasion.draw is not None:
            wanted = self._settings.stored(occasion.problem.row) or size
            size = next(divisor for divisor in range(min(wanted, length), 0, -1) if length % divisor == 0)
        return [Choice(BlockPlan(size))] * occasion.count
