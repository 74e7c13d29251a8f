"""The generated problems of reasoning-gym: one of its data sets, or a weighted list of them."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from etude.core.errors import EtudeError, require_extra, suggest
from etude.core.randomness import derive_seed
from etude.core.records import Row, Split, Verdict
from etude.core.settings import Settings
from etude.tasks.rewards import listed
from etude.tasks.tagged import TaggedTask, ask_for, split_of, tagged
from etude.verifiers import reasoning_gym
from etude.verifiers.answers import find_answer

HELD_OUT_ONE_IN = 5
_BATCH = 1024  # entries in one call of a worker
_PATIENCE = 1000  # entries in a row that give nothing new, after which a data set has run out


class GymDataset(Settings):
    name: str
    """As reasoning-gym registers it, such as `chain_sum`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The data set's own settings, such as `max_terms`."""
    weight: PositiveFloat = 1.0
    """Sets its share of the problems."""
    domain: str | None = Field(None, pattern=r"^[^/#]+$")
    """The name under which its metrics are reported. By default, `name`."""


class ReasoningGym(TaggedTask):
    """A question's text alone decides whether it is held out, so no run trains on another's held-out questions."""

    columns: ClassVar[tuple[str, ...]] = ("dataset", "question")
    instruction: ClassVar[str] = ask_for("only the final answer, in the form that is asked for,")
    partial_metric: ClassVar[str] = "partial"

    name: str = "reasoning_gym"
    dataset: Annotated[tuple[GymDataset, ...], BeforeValidator(listed), Field(min_length=1)]
    """A data set's name, or a table with its `name`, `config`, `weight` and `domain`; or a list of those."""
    train_size: int = Field(10_000, ge=1, le=10**7)
    """How many training problems to make in all. There are fewer if a data set runs out of new questions."""
    test_size: int = Field(500, ge=1, le=10**7)
    """How many held-out problems to make in all."""
    seed: int = 0
    """Chooses the problems. It is apart from the run's seed, so that runs can be compared on the same ones."""
    partial_credit: NonNegativeFloat = 1.0
    """The weight of what `score_answer` gives an answer that is not right. At 1, the reward is reasoning-gym's."""

    @model_validator(mode="after")
    def _refuse_shared_domains(self) -> Self:
        if len(self._datasets) < len(self.dataset):
            raise ValueError("dataset lists a data set twice. Give each a domain of its own.")
        return self

    def check(self) -> None:
        require_extra("reasoning_gym", "reasoning-gym")
        for dataset in self.dataset:
            _entries(dataset, 0, 8)
        super().check()

    def default_source(self, split: Split) -> Iterator[Row]:
        size = self.train_size if split == "train" else self.test_size
        totals = list(itertools.accumulate((dataset.weight for dataset in self.dataset), initial=0.0))
        bounds = itertools.pairwise(round(size * total / totals[-1]) for total in totals)
        seen: set[str] = set()
        for domain, (start, end) in zip(self._datasets, bounds, strict=True):
            yield from itertools.islice(self._rows(domain, split, end - start, seen), end - start)

    def check_row(self, row: Row) -> None:
        if row["dataset"] not in self._datasets:
            raise ValueError(f"task.dataset lacks {row['dataset']!r}. {suggest(str(row['dataset']), self._datasets)}")
        reasoning_gym.check_entry(self._datasets[row["dataset"]].name, row)

    def question(self, row: Row) -> str:
        return str(row["question"]).rstrip()

    def domain(self, row: Row) -> str:
        return str(row["dataset"])

    def solution(self, row: Row) -> str | None:
        return None if row.get("answer") is None else tagged(str(row["answer"]))

    def assess(self, completion: str, row: Row) -> Verdict:
        dataset, answer = self._datasets[row["dataset"]], find_answer(completion)
        score = 0.0 if answer is None else reasoning_gym.score(dataset.name, dataset.config, answer, row)
        correct = score > 1 or math.isclose(score, 1)
        return Verdict(correct, float(correct), {self.partial_metric: 0.0 if correct else score})

    def _rows(self, domain: str, split: Split, wanted: int, seen: set[str]) -> Iterator[Row]:
        """The data set's new questions for the split, until it has no more."""
        require_extra("reasoning_gym", "reasoning-gym")
        dataset, misses = self._datasets[domain], 0
        # Entry i is made from seed + i, and numpy takes seeds of 32 bits.
        first = derive_seed(self.seed, dataset.name, json.dumps(dataset.config, sort_keys=True), split) % 2**31
        batch = min(_BATCH, max(wanted, 8))
        for seed in itertools.count(first, batch):
            for entry in _entries(dataset, seed, batch):
                question = " ".join(entry["question"].split())
                misses += 1
                if question not in seen and split_of(question, one_in=HELD_OUT_ONE_IN) == split:
                    seen.add(question)
                    misses = 0
                    yield {**entry, "dataset": domain}
                elif misses >= _PATIENCE:
                    return

    @functools.cached_property
    def _datasets(self) -> dict[str, GymDataset]:
        return {dataset.domain or dataset.name: dataset for dataset in self.dataset}


def _entries(dataset: GymDataset, seed: int, size: int) -> list[dict[str, Any]]:
    try:
        return reasoning_gym.generate(dataset.name, dataset.config, seed, size)
    except ValueError as error:
        raise EtudeError(f"task.dataset: {error}") from error
