from pydantic import Field

from etude.blocks.marking import Marked, Marking
from etude.blocks.planner import Choice, Occasion, Planner
from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan, Lexicon


class B1(Marking, Schedule):
    """Blocks that end where the model writes a marker (arXiv:2605.02263)."""

    name: str = "b1"
    size: int | None = Field(None, ge=1)
    """The window: the longest that a block can be. By default, half of the completion."""

    def build(self, model: Lexicon, seed: int) -> Planner:
        return Marked(_Window(model, self.size), self)

    @property
    def only_sets_sizes(self) -> bool:
        return False


class _Window(Planner):
    def __init__(self, model: Lexicon, size: int | None) -> None:
        super().__init__(model)
        self._size = size

    def plan(self, occasion: Occasion) -> list[Choice]:
        return [Choice(BlockPlan(self._size or max(1, occasion.length // 2)))] * occasion.count
