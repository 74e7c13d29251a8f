"""The `blocks` table of a recipe."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, PositiveInt

from etude.blocks.planner import Planner
from etude.core.blocks import Lexicon
from etude.core.records import Problem
from etude.core.settings import Component

Sizes = Annotated[
    tuple[PositiveInt, ...], Field(min_length=1, max_length=64), AfterValidator(lambda sizes: tuple(sorted({*sizes})))
]
"""Candidate block sizes, smallest first."""


class Schedule(Component):
    package: ClassVar[str] = "etude.blocks.named"

    @abstractmethod
    def build(self, model: Lexicon, seed: int) -> Planner: ...

    @property
    def only_sets_sizes(self) -> bool:
        """Whether it leaves prompts, tokens and rewards alone."""
        return True

    def warning(self, problems: Sequence[Problem], length: int) -> str | None:
        """Why it would have nothing to choose in training on these problems, with completions this long."""
        return None
