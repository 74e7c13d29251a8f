"""The `curriculum` table of a recipe."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from etude.config.components import Component
from etude.core.records import Problem
from etude.curricula.coordinator import Coordinator, Grow, Refill, Retire
from etude.curricula.selector import Selector


class Curriculum(Component):
    package: ClassVar[str] = "etude.curricula.named"

    grow: Grow | None = None
    refill: Refill | None = None
    retire: Retire | None = None

    @abstractmethod
    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> Selector:
        """A selector over the training problems, at the start of a run."""

    def check(self) -> None:
        """Refuses what can be seen to be wrong without the problems, such as a missing file."""

    def needing_rewards(self) -> str | None:
        """The setting, if any, that learns from rewards, and so cannot serve supervised training."""
        return "refill" if self.refill else self.needing_outcomes()

    def needing_outcomes(self) -> str | None:
        """The setting, if any, that reads `verdict.correct`, and so cannot serve a reward without a pass rate."""
        return "retire" if self.retire else "grow" if self.grow else None

    def start(self, problems: Sequence[Problem], seed: int, group_size: int) -> Coordinator:
        return Coordinator(self.build(problems, seed, group_size), group_size, self.refill, self.retire, self.grow)
