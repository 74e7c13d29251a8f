"""Blocks of one size, and b1, which lets the model end them early."""

from pydantic import Field

from etude.blocks.planner import OneSize, Planner
from etude.blocks.schedule import Marked, Marking, Schedule
from etude.core.blocks import Lexicon


class Fixed(Schedule):
    """One size for every block of every rollout."""

    name: str = "fixed"
    size: int | None = Field(None, ge=1)
    """By default, the model's own."""

    def build(self, model: Lexicon, seed: int) -> Planner:
        return OneSize(model, lambda occasion: self.size)


class B1(Marking, Schedule):
    """Blocks that end where the model writes a marker (arXiv:2605.02263)."""

    name: str = "b1"
    size: int | None = Field(None, ge=1)
    """The window: the longest that a block can be. By default, half of the completion."""

    def build(self, model: Lexicon, seed: int) -> Planner:
        return Marked(OneSize(model, lambda occasion: self.size or max(1, occasion.length // 2)), self)

    @property
    def only_sets_sizes(self) -> bool:
        return False
