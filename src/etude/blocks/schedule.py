"""The `blocks` table of a recipe."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from etude.blocks.planner import Planner
from etude.core.blocks import Lexicon
from etude.core.records import Problem
from etude.core.settings import Component, several

MOST_SIZES = 64


def _ordered(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if not 0 < len(sizes) <= MOST_SIZES:
        raise ValueError(f"needs from 1 to {MOST_SIZES} sizes, such as 4,8,16.")
    return tuple(sorted(set(sizes)))


Sizes = Annotated[tuple[PositiveInt, ...], BeforeValidator(several), AfterValidator(_ordered)]
"""Candidate block sizes, smallest first."""


class Schedule(Component):
    package: ClassVar[str] = "etude.blocks.named"
    embeds: ClassVar[bool] = False
    """Whether it reads the model's embeddings."""

    @abstractmethod
    def build(self, model: Lexicon, seed: int) -> Planner: ...

    @property
    def only_sets_sizes(self) -> bool:
        """Whether it leaves prompts, tokens and rewards alone."""
        return True

    def warning(self, problems: Sequence[Problem], length: int) -> str | None:
        """Why it would have nothing to choose in training on these problems, with completions this long."""
        return None
