from pydantic import Field

from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan
from etude.core.records import Problem


class Fixed(Schedule):
    """One size for every block of every rollout."""

    name: str = "fixed"
    size: int | None = Field(None, ge=1)
    """By default, the model's own."""

    def plan(self, problem: Problem, sample: int) -> BlockPlan | None:
        return BlockPlan(self.size) if self.size else None
