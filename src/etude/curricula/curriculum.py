"""The `curriculum` table of a recipe."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from etude.core.protocols import Selector
from etude.core.records import Problem
from etude.core.settings import Component


class Curriculum(Component):
    package: ClassVar[str] = "etude.curricula.named"

    @abstractmethod
    def build(self, problems: Sequence[Problem], seed: int) -> Selector:
        """A selector over the training problems, at the start of a run."""
