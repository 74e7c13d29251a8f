"""The `blocks` table of a recipe."""

from abc import abstractmethod
from typing import ClassVar

from etude.core.blocks import BlockPlan
from etude.core.records import Problem
from etude.core.settings import Component


class Schedule(Component):
    package: ClassVar[str] = "etude.blocks.named"

    @abstractmethod
    def plan(self, problem: Problem, sample: int) -> BlockPlan | None:
        """The blocks of one rollout of a group. None leaves them to the model."""
