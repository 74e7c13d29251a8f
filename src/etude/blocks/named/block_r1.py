"""The block_r1 schedule: each training row names its own block size."""

from collections.abc import Sequence

from pydantic import Field

from etude.blocks.planner import Occasion, OneSize, Planner
from etude.blocks.schedule import Markable
from etude.core.blocks import Lexicon
from etude.core.records import Problem, Row
from etude.core.sequences import spread
from etude.core.wording import counted

ROWS_CHECKED = 2000


class BlockR1(Markable):
    """Each training row has its own size, chosen beforehand by `etude blocks build` (arXiv:2605.11726)."""

    name: str = "block_r1"
    column: str = "br1_best_block_size"
    size: int = Field(32, ge=1)
    """For a row that has none, and for every row in evaluation."""

    def build_unmarked(self, model: Lexicon) -> Planner:
        return OneSize(model, self._size_for)

    def warning(self, problems: Sequence[Problem], length: int) -> str | None:
        places = list(spread(range(len(problems)), ROWS_CHECKED))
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

    def _size_for(self, occasion: Occasion) -> int:
        if occasion.draw is None:
            return self.size
        wanted, length = self.stored(occasion.problem.row) or self.size, occasion.length
        return next(divisor for divisor in range(min(wanted, length), 0, -1) if length % divisor == 0)
