"""Blocks of one size, and b1, which lets the model end them early."""

from pydantic import Field

from etude.blocks.planner import Choice, Occasion, Planner
from etude.blocks.schedule import Marked, Marking, Schedule
from etude.core.blocks import BlockPlan, Lexicon


class Fixed(Schedule):
    """One size for every block of every rollout."""

    name: str = "fixed"
    size: int | None = Field(None, ge=1)
    """By default, the model's own."""

    def build(self, model: Lexicon, seed: int) -> Planner:
        return _Constant(model, BlockPlan(self.size) if self.size else None)


class _Constant(Planner):
    def __init__(self, model: Lexicon, plan: BlockPlan | None) -> None:
        super().__init__(model)
        self._choice = Choice(plan)

    def plan(self, occasion: Occasion) -> list[Choice]:
        return [self._choice] * occasion.count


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
