from pydantic import Field

from etude.blocks.planner import Choice, Occasion, Planner
from etude.blocks.schedule import Schedule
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
