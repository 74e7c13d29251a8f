"""The bases of tasks that ask for `<reasoning>` and `<answer>` blocks, and of puzzles that make their own problems."""

import random
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import PositiveInt, field_validator, model_validator

from etude.core.randomness import derive_seed
from etude.core.records import Row, Split, Verdict
from etude.core.settings import Settings
from etude.data.sources import Hub
from etude.tasks.dataset import DatasetTask
from etude.verifiers.answers import answer_block


def ask_for(answer: str) -> str:
    return f"Work it out between <reasoning> and </reasoning>. Then give {answer} between <answer> and </answer>."


def tagged(answer: str, reasoning: str = "") -> str:
    """A completion in the format that `ask_for` describes."""
    block = f"<answer>\n{answer}\n</answer>"
    return f"<reasoning>\n{reasoning.strip()}\n</reasoning>\n{block}" if reasoning else block


class TaggedTask(DatasetTask):
    """The base of tasks that ask for a `<reasoning>` block and then an `<answer>` block."""

    format_metric: ClassVar[str] = "answered"

    @abstractmethod
    def assess(self, completion: str, row: Row) -> Verdict:
        """`grade`, before the format is looked at. A box with no block can be correct, but earns no format reward."""

    def grade(self, completion: str, row: Row) -> Verdict:
        verdict = self.assess(completion, row)
        has_block = bool((answer_block(completion) or "").strip())
        return replace(verdict, metrics={**verdict.metrics, self.format_metric: float(has_block)})


_PATIENCE = 5_000  # draws in a row that give nothing new, after which the problems have run out


def split_of(family: Hashable, *, one_in: int) -> Split:
    """Where a family of problems belongs. No seed or difficulty changes it, so no run trains on another's test."""
    return "test" if derive_seed(0, "held out", repr(family)) % one_in == 0 else "train"


class Generator(Settings):
    train: PositiveInt = 10_000
    """How many training problems to make. There are fewer if the difficulty has no more."""
    test: PositiveInt = 500
    """How many held-out problems to make."""
    seed: int = 0
    """Chooses the problems. It is apart from the run's seed, so that runs can be compared on the same ones."""

    @abstractmethod
    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row] | None:
        """What tells a problem from others, and its row; or None if this draw gave none for the split."""

    def rows(self, split: Split) -> Iterator[Row]:
        rng, seen, misses = random.Random(derive_seed(self.seed, "problems", split)), set[Hashable](), 0
        while len(seen) < getattr(self, split) and misses < _PATIENCE:
            drawn = self.draw(rng, split)
            if drawn is None or drawn[0] in seen:
                misses += 1
            else:
                seen.add(drawn[0])
                misses = 0
                yield drawn[1]


class PuzzleTask(TaggedTask):
    """The base of puzzles that can make their own problems."""

    generate: Generator | None = None
    worked: bool = True
    """Whether solutions, for supervised training and few-shot examples, reason before they answer."""

    def default_source(self, split: Split) -> Hub | Iterator[Row] | None:
        return self.generate.rows(split) if self.generate else self.hub_splits.get(split)

    def written(self, answer: str, steps: object) -> str:
        """A worked solution. `steps` may be any cell of a user's row, and is shown only if it is a list."""
        return tagged(answer, "\n".join(map(str, steps)) if self.worked and isinstance(steps, list) else "")

    @field_validator("generate", mode="before")
    @classmethod
    def _true_means_defaults(cls, value: Any) -> Any:
        return {} if value is True else value

    @model_validator(mode="after")
    def _refuse_idle_generator(self) -> Self:
        if self.generate and self.is_changed("generate") and self.train is not None and self.test is not None:
            raise ValueError("train and test are both set, so generate would do nothing. Remove one of the three.")
        return self
