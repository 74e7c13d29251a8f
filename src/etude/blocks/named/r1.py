"""The r1 schedule: a bandit over block sizes for each domain or cluster of prompts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from etude.blocks.planner import Choice, Occasion, Planner, Trial, trials, unit
from etude.blocks.schedule import Markable, Sizes
from etude.core.advantages import ROUNDING
from etude.core.blocks import BlockPlan, Lexicon, Vector
from etude.core.records import Group, Problem
from etude.core.settings import Settings


class Prototypes(Settings):
    """Clusters of prompts, found during training. Built from Block-R1's description of them."""

    limit: int = Field(64, ge=1)
    deviations: float = Field(2.5, ge=0)
    """A prompt opens a cluster if it is this much less like the nearest one than that one's members were."""
    rate: float = Field(0.1, gt=0, le=1)
    """The rate of the moving mean and variance of a cluster's similarities."""
    least_members: int = Field(3, ge=2)
    """A cluster with fewer takes any prompt."""


class R1(Markable):
    """Tries the sizes in turn, learns a value for each in each domain, and evaluates at the best (arXiv:2605.11726)."""

    embeds = True

    name: str = "r1"
    sizes: Sizes = (16, 32, 64, 128)
    """The candidates. Those that divide the completion's length are tried."""
    size: int = Field(32, ge=1)
    """Used when no candidate divides it, and for evaluation before anything is learnt."""
    rate: float = Field(0.1, gt=0, le=1)
    """How far each completion moves its size's value."""
    efficiency: float = Field(0.1, ge=0)
    """A bonus to the values of larger sizes: this much for the largest."""
    domains: tuple[str, ...] | None = Field(None, min_length=1)
    """Only these get values of their own. By default, all."""
    prototypes: Prototypes | None = None
    """Learn values for clusters of prompts, in place of domains."""

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.domains and self.prototypes:
            raise ValueError("prototypes take the place of domains. Keep one.")
        return self

    def build_unmarked(self, model: Lexicon) -> Planner:
        return Bandit(model, self)

    def warning(self, problems: Sequence[Problem], length: int) -> str | None:
        if len(sizes := self.candidates(length)) > 1:
            return None
        return (
            f"r1 has only the size {sizes[0]} to try. Give blocks.sizes at least two that divide "
            f"sampling.max_tokens, which is {length}."
        )

    def candidates(self, length: int) -> tuple[int, ...]:
        return tuple(size for size in self.sizes if length % size == 0) or (self.size,)


@dataclass
class Cluster:
    """A domain or a prototype. Its values and counts run along its sizes."""

    sizes: list[int]
    values: list[float]
    counts: list[int]
    total: list[float]
    """The sum of the embeddings of its completions' prompts."""
    members: int = 0
    similarity: float = 0.0
    variance: float = 0.0

    @classmethod
    def empty(cls, sizes: Sequence[int], width: int) -> Self:
        return cls(list(sizes), [0.0] * len(sizes), [0] * len(sizes), [0.0] * width)

    @property
    def best(self) -> int:
        return self.sizes[self.values.index(max(self.values))]

    def admit(self, similarity: float, rate: float) -> None:
        """Adds a member's similarity. Plain averages serve until there are enough members for moving averages."""
        rate, gap = max(rate, 1 / self.members), similarity - self.similarity
        self.similarity += rate * gap
        self.variance = (1 - rate) * (self.variance + rate * gap**2)


class Bandit(Planner):
    def __init__(self, model: Lexicon, settings: R1) -> None:
        super().__init__(model)
        self._settings = settings
        self.clusters: dict[str, Cluster] = {}
        self._directions: dict[str, Vector] = {}

    def plan(self, occasion: Occasion) -> list[Choice]:
        embedding = self.model.embed(occasion.prompt)
        if occasion.draw is None:
            return [Choice(BlockPlan(self._best(occasion.problem.domain, embedding)))] * occasion.count
        sizes = self._settings.candidates(occasion.length)
        return [Choice(BlockPlan(sizes[turn]), sizes, embedding) for turn in occasion.rotation(len(sizes))]

    def update(self, groups: Sequence[Group]) -> None:
        settings = self._settings
        for trial in trials(groups):
            if settings.domains and trial.domain not in settings.domains:
                continue
            name = self._join(trial, settings.prototypes) if settings.prototypes else trial.domain
            cluster = self.clusters.setdefault(name, Cluster.empty(trial.sizes, len(trial.embedding)))
            total = np.array(cluster.total) + len(trial.outcomes) * trial.embedding
            cluster.total, self._directions[name] = total.tolist(), unit(total)
            cluster.members += 1
            for size, advantage in trial.outcomes:
                place, bonus = cluster.sizes.index(size), settings.efficiency * size / cluster.sizes[-1]
                cluster.values[place] += settings.rate * (advantage + bonus - cluster.values[place])
                cluster.counts[place] += 1

    def state_dict(self) -> dict[str, Any]:
        return {"clusters": {name: asdict(cluster) for name, cluster in self.clusters.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.clusters = {name: Cluster(**saved) for name, saved in state["clusters"].items()}
        self._directions = {name: unit(np.array(cluster.total)) for name, cluster in self.clusters.items()}

    def _best(self, domain: str, embedding: Vector) -> int:
        if not self.clusters:
            return self._settings.size
        is_known = domain in self.clusters and not self._settings.prototypes
        return self.clusters[domain if is_known else self._nearest(embedding)[0]].best

    def _nearest(self, embedding: Vector) -> tuple[str, float]:
        direction = unit(embedding)
        cosines = ((name, float(own @ direction)) for name, own in self._directions.items())
        return max(cosines, key=lambda pair: pair[1])

    def _join(self, trial: Trial, rule: Prototypes) -> str:
        """The name of the prototype that the prompt belongs to, which may be a new one."""
        if self.clusters:
            name, similarity = self._nearest(trial.embedding)
            cluster = self.clusters[name]
            is_stranger = similarity < cluster.similarity - rule.deviations * math.sqrt(cluster.variance) - ROUNDING
            if not is_stranger or cluster.members < rule.least_members or len(self.clusters) == rule.limit:
                cluster.admit(similarity, rule.rate)
                return name
        return f"prototype {len(self.clusters)}"
