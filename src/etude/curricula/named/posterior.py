"""Learns each problem's pass rate while training, and draws those most likely to give a mixed group."""

import bisect
import functools
import itertools
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from math import exp, lgamma
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from etude.core.errors import EtudeError
from etude.core.records import Group, Problem
from etude.curricula.curriculum import Curriculum
from etude.curricula.maps import Mapped, fingerprint, refuse_if_changed
from etude.curricula.named.orders import Shuffle
from etude.curricula.selector import Selector, uniform
from etude.data.cells import value_at

Moments = tuple[float, float]
"""A pass rate's mean, and the mean of its square."""

_UNIFORM: Moments = 1 / 2, 1 / 3
_BORROWED = 2
"""How many problems' worth of belief a family takes from the whole pool, and the pool from a uniform prior."""


class Posterior(Mapped, Curriculum):
    """Needs no offline pass, and starts from a map if there is one."""

    name: str = "posterior"
    share_by: str | None = None
    """A column. Problems of one domain with the same value share a prior. By default a whole domain does."""
    candidates: int = Field(16, ge=2, le=4096)
    """Each draw chooses among this many problems, the next in a shuffled order."""
    sharpness: float = Field(2.0, gt=0, le=16)
    """A candidate's weight is its chance of a mixed group, to this power."""
    headroom: float = Field(3.0, ge=0, le=16)
    """It is multiplied by the expected failure rate to this power, since what is mostly solved teaches little."""
    explore: float = Field(0.05, gt=0, le=1)
    """The share of draws that ignore the weights, so that no problem is shut out."""
    decay: float = Field(0.2, ge=0, le=1)
    """What a problem's earlier groups are still worth when it has a new one."""
    half_life: float = Field(200.0, gt=0)
    """The steps after which any evidence counts half, since the policy has moved on."""

    def needing_rewards(self) -> str:
        return "name=posterior"

    def needing_outcomes(self) -> str:
        return "name=posterior"

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> "PosteriorSelector":
        if group_size < 2:
            raise EtudeError("The posterior curriculum looks for mixed groups, so group_size must be at least 2.")
        seen = functools.cache(lambda mean, attempts: Evidence().after(mean * attempts, attempts, 0, 0.0))
        unseen = Evidence()
        mapped = [
            unseen if entry.mean is None else seen(entry.mean, max(entry.attempts or group_size, 2))
            for entry in self.difficulties(problems)
        ]
        if self.map and self.strict_metadata and (gaps := sum(not each.attempts for each in mapped)):
            raise EtudeError(
                f"The map {self.map} gives {gaps:,} of the {len(mapped):,} problems no difficulty.posterior_mean. "
                "Make it with `etude difficulty`, or set curriculum.strict_metadata=false."
            )
        order = Shuffle().build(problems, seed)
        return PosteriorSelector(self, order, self._families(problems), mapped, seed, group_size)

    def _families(self, problems: Sequence[Problem]) -> list[int]:
        numbers: dict[tuple[str, str], int] = {}
        keys = ((problem.domain, repr(value_at(problem.row, self.share_by))) for problem in problems)
        families = [numbers.setdefault(key, len(numbers)) for key in keys]
        if self.share_by and all(value == "None" for _, value in numbers):
            columns = list(problems[0].row)[:30]
            raise EtudeError(f"curriculum.share_by: no row has '{self.share_by}'. The first row has: {columns}.")
        return families


class Evidence(NamedTuple):
    """What is known of one problem, as of `step`."""

    passes: float = 0.0
    attempts: float = 0.0
    step: int = 0
    rate: float = 0.0
    square: float = 0.0
    """These two estimate the pass rate and its square without bias, from the latest group alone."""

    def after(self, passes: float, attempts: int, step: int, kept: float) -> "Evidence":
        rate = passes / attempts
        square = rate * max(passes - 1, 0) / (attempts - 1) if attempts > 1 else rate
        return Evidence(kept * self.passes + passes, kept * self.attempts + attempts, step, rate, square)


class Family(NamedTuple):
    """Fading sums over some problems' latest groups. Each counts once, or those drawn most would set the prior."""

    problems: float = 0.0
    rates: float = 0.0
    squares: float = 0.0
    step: int = 0

    def plus(self, evidence: Evidence, weight: float, step: int, fade: float) -> "Family":
        kept = fade ** (step - self.step)
        sums = kept * self.rates + weight * evidence.rate, kept * self.squares + weight * evidence.square
        return Family(kept * self.problems + weight, *sums, step)

    def moments(self, parent: Moments, step: int, fade: float) -> Moments:
        kept = fade ** (step - self.step)
        total = kept * self.problems + _BORROWED
        mean = (kept * self.rates + _BORROWED * parent[0]) / total
        return mean, (kept * self.squares + _BORROWED * parent[1]) / total


def beta_with(moments: Moments) -> tuple[float, float]:
    """The Beta of these moments, never so narrow that a problem's own groups could not outweigh it."""
    mean = min(max(moments[0], 1e-4), 1 - 1e-4)
    strength = mean * (1 - mean) / max(moments[1] - mean**2, 1e-9) - 1
    strength = min(max(strength, 0.1), 20.0)
    return mean * strength, (1 - mean) * strength


def mixed_chance(a: float, b: float, size: int) -> float:
    """The chance that `size` attempts, at a pass rate drawn from Beta(a, b), neither all pass nor all fail."""
    shared = lgamma(a + b) - lgamma(a + b + size)
    return max(1 - exp(lgamma(a + size) - lgamma(a) + shared) - exp(lgamma(b + size) - lgamma(b) + shared), 0.0)


class PosteriorSelector(Selector):
    def __init__(
        self, settings: Posterior, order: Selector, family_of: list[int], mapped: list[Evidence], seed: int, size: int
    ) -> None:
        self._settings = settings
        self._order = order
        self._family_of = array("I", family_of)
        self._seed = seed
        self._group_size = size
        self._fade = 0.5 ** (1 / settings.half_life)
        self._map = fingerprint(np.array([each.passes for each in mapped]))
        self._starts = list(dict.fromkeys(mapped))
        numbers = {evidence: number for number, evidence in enumerate(self._starts)}
        self._start_of = array("I", map(numbers.__getitem__, mapped))
        """A map has few distinct entries, and a compact index of them keeps a draw out of main memory."""
        self._observed: dict[int, Evidence] = {}
        self._families = [Family()] * (max(family_of) + 2)
        """The last is the whole pool."""
        self._drawn = 0
        self._step = 0
        """The latest observed. Beliefs change only then, so draws do not depend on when they are asked for."""
        self._figures: dict[str, float] = {}
        for (family, evidence), problems in Counter(zip(family_of, mapped, strict=True)).items():
            if evidence.attempts:
                self._count(family, evidence, problems, 0)
        self._reset_caches()

    def draw(self, count: int, step: int) -> list[int]:
        return [self._choose(self._order.draw(self._settings.candidates, step)) for _ in range(count)]

    def belief(self, index: int) -> tuple[float, float]:
        """The Beta posterior of the problem's pass rate."""
        return self._posterior(self._family_of[index], self._evidence(index))

    def exclude(self, index: int) -> None:
        self._order.exclude(index)

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        self._figures = {}
        if groups:
            beliefs = (self.belief(group.draw.index) for group in groups)
            self._figures["expected_mixed"] = fmean(mixed_chance(a, b, self._group_size) for a, b in beliefs)
            self._figures["mixed"] = fmean(group.has_mixed_outcomes for group in groups)
        self._step = max(step, self._step)
        for group in groups:
            # A broken verifier says nothing. A prompt too long for the model is a failure, and so is seldom redrawn.
            outcomes = [rollout.verdict.correct for rollout in group.rollouts if rollout.verdict.error is None]
            if outcomes:
                self._record(group.draw.index, sum(outcomes), len(outcomes))
        self._reset_caches()

    def metrics(self) -> dict[str, float]:
        return self._figures | {"seen": len(self._observed) / len(self._start_of)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "map": self._map,
            "order": self._order.state_dict(),
            "drawn": self._drawn,
            "step": self._step,
            "evidence": [[index, *evidence] for index, evidence in self._observed.items()],
            "families": list(self._families),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        refuse_if_changed(state["map"], self._map)
        self._order.load_state_dict(state["order"])
        self._drawn, self._step = state["drawn"], state["step"]
        self._families = [Family(*family) for family in state["families"]]
        self._observed = {index: Evidence(*evidence) for index, *evidence in state["evidence"]}
        self._reset_caches()

    def _choose(self, candidates: list[int]) -> int:
        explore, share = self._settings.explore, uniform(self._seed, "posterior", self._drawn)
        self._drawn += 1
        if share < explore:
            return candidates[int(share / explore * len(candidates))]
        sums = list(itertools.accumulate([self._weight(self._family_of[at], self._evidence(at)) for at in candidates]))
        return candidates[bisect.bisect_left(sums, (share - explore) / (1 - explore) * sums[-1])]

    def _weigh(self, family: int, evidence: Evidence) -> float:
        a, b = self._posterior(family, evidence)
        mixed, failing = mixed_chance(a, b, self._group_size), b / (a + b)
        return float(mixed**self._settings.sharpness * failing**self._settings.headroom)

    def _posterior(self, family: int, evidence: Evidence) -> tuple[float, float]:
        (a, b), kept = self._prior(family), self._fade ** (self._step - evidence.step)
        return a + kept * evidence.passes, b + kept * (evidence.attempts - evidence.passes)

    def _fit(self, family: int) -> tuple[float, float]:
        pool = self._families[-1].moments(_UNIFORM, self._step, self._fade)
        return beta_with(self._families[family].moments(pool, self._step, self._fade))

    def _reset_caches(self) -> None:
        """Priors and weights hold until the next observation, and many problems share one."""
        self._prior, self._weight = functools.cache(self._fit), functools.cache(self._weigh)

    def _evidence(self, index: int) -> Evidence:
        return self._observed.get(index) or self._starts[self._start_of[index]]

    def _record(self, index: int, passes: int, attempts: int) -> None:
        """A problem's new group takes the place of its last in the priors."""
        before, family, step = self._evidence(index), self._family_of[index], self._step
        faded = self._fade ** (step - before.step)
        self._observed[index] = before.after(passes, attempts, step, self._settings.decay * faded)
        self._count(family, self._observed[index], 1, step)
        if before.attempts:
            self._count(family, before, -faded, step)

    def _count(self, family: int, evidence: Evidence, weight: float, step: int) -> None:
        for number in (family, -1):
            self._families[number] = self._families[number].plus(evidence, weight, step, self._fade)
