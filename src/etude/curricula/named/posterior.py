"""Learns pass rates while training, of problems never tried too, and draws those most likely to give a mixed group."""

import functools
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from etude.core.errors import EtudeError
from etude.core.randomness import stream
from etude.core.records import Group, Problem
from etude.curricula.curriculum import Curriculum
from etude.curricula.maps import Mapped, fingerprint, refuse_if_changed
from etude.curricula.named.orders import Shuffle
from etude.curricula.predictor import RATES, Features, Floats, Predictor, Result, beliefs_from, features_of
from etude.curricula.selector import Selector, uniform
from etude.data.cells import value_at

_FIRST_LESSONS = 1024
"""The most problems of a map from which the predictor learns before the first step."""


class Posterior(Mapped, Curriculum):
    """Needs no offline pass, and starts from a map if there is one."""

    name: str = "posterior"
    share_by: str | None = None
    """A column that tells difficulty, such as a level or a source. The predictor reads it beside the prompt."""
    candidates: int = Field(16, ge=2, le=4096)
    """Each draw chooses among this many problems, the next in a shuffled order."""
    sharpness: float = Field(2.0, gt=0, le=16)
    """A candidate's weight is its chance of a mixed group over the group's expected size, to this power."""
    headroom: float = Field(1.0, ge=0, le=16)
    """It is multiplied by the expected failure rate to this power, since what is mostly solved teaches little."""
    explore: float = Field(0.05, gt=0, le=1)
    """The share of draws that ignore the weights, so that no problem is shut out."""
    decay: float = Field(0.2, ge=0, le=1)
    """What a problem's earlier groups are still worth when it has a new one."""
    half_life: float = Field(200.0, gt=0)
    """The steps after which any evidence counts half, since the policy has moved on."""

    def needing_outcomes(self) -> str:
        return "name=posterior"

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> "PosteriorSelector":
        if group_size < 2:
            raise EtudeError("The posterior curriculum looks for mixed groups, so group_size must be at least 2.")
        entries = self.difficulties(problems)
        attempts = np.array([group_size if each.attempts is None else each.attempts for each in entries]).clip(2)
        attempts[[each.mean is None for each in entries]] = 0
        if self.map and self.strict_metadata and (gaps := np.sum(attempts == 0)):
            raise EtudeError(
                f"The map {self.map} gives {gaps:,} of the {len(entries):,} problems no difficulty.posterior_mean. "
                "Make it with `etude difficulty`, or set curriculum.strict_metadata=false."
            )
        if self.share_by and all(value_at(problem.row, self.share_by) is None for problem in problems):
            columns = list(problems[0].row)[:30]
            raise EtudeError(f"curriculum.share_by: no row has '{self.share_by}'. The first row has: {columns}.")
        passes = np.array([each.mean or 0.0 for each in entries]) * attempts
        return PosteriorSelector(self, problems, np.column_stack([passes, attempts]), seed, group_size)

    def prospects(self, rates: Floats, group_size: int) -> Floats:
        """Three rows: at each pass rate, the chance of a mixed group, its expected size, and the failure rate."""
        rounds = list(self.grow.rounds(group_size)) if self.grow else [slice(0, group_size)]
        mixed = 1 - rates ** rounds[0].stop - (1 - rates) ** group_size
        size = sum((each.stop - each.start) * (1 - rates) ** each.start for each in rounds)
        return np.array([mixed, size, 1 - rates])

    def weights(self, prospects: Floats) -> Floats:
        """A growing group is largest where it is hopeless, so the chance of a signal counts by what it costs."""
        mixed, size, failing = prospects
        weights: Floats = (mixed / size) ** self.sharpness * failing**self.headroom
        return weights


class Evidence(NamedTuple):
    """A problem's own results, as of `step`."""

    passes: float
    attempts: float
    step: int = 0


class PosteriorSelector(Selector):
    """A problem's pass rate has the predictor's prior, and the likelihood of its own results, which fade."""

    def __init__(self, settings: Posterior, problems: Sequence[Problem], mapped: Floats, seed: int, size: int) -> None:
        self._settings = settings
        self._problems = problems
        self._mapped = mapped
        """Each problem's passes and attempts in the map."""
        self._seed = seed
        self._prospects = settings.prospects(RATES, size)
        self._order = Shuffle().build(problems, seed)
        self._fade = 0.5 ** (1 / settings.half_life)
        self._map = fingerprint(mapped[:, 0].copy())
        self._observed: dict[int, Evidence] = {}
        self._drawn = 0
        self._step = 0
        """The latest observed. Beliefs change only then, so draws do not depend on when they are asked for."""
        self._figures: dict[str, float] = {}
        self._features = functools.lru_cache(4096)(self._read)
        self._predictor = Predictor()
        self._learn_from_some(np.flatnonzero(mapped[:, 1]).tolist())

    def draw(self, count: int, step: int) -> list[int]:
        return [self._choose(self._order.draw(self._settings.candidates, step)) for _ in range(count)]

    def beliefs(self, indices: Sequence[int]) -> Floats:
        """Each problem's posterior over `RATES`."""
        passes, attempts, _ = np.array([self._evidence(index) for index in indices]).T
        return beliefs_from(*self._predictor.predict([self._features(index) for index in indices]), passes, attempts)

    def exclude(self, index: int) -> None:
        self._order.exclude(index)

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        self._figures = {}
        if groups:
            beliefs = self.beliefs([group.draw.index for group in groups])
            self._figures["expected_mixed"] = fmean(beliefs @ self._prospects[0])
            self._figures["mixed"] = fmean(group.has_mixed_outcomes for group in groups)
        if step > self._step:
            self._predictor.fade(self._fade ** (step - self._step))
            self._step = step
        results, decay = [], self._settings.decay
        for group in groups:
            # A broken verifier says nothing. A prompt too long for the model is a failure, and so is seldom redrawn.
            if outcomes := [rollout.verdict.correct for rollout in group.rollouts if rollout.verdict.error is None]:
                index, passes, attempts = group.draw.index, sum(outcomes), len(outcomes)
                old = self._evidence(index)
                self._observed[index] = Evidence(decay * old.passes + passes, decay * old.attempts + attempts, old.step)
                results.append(Result(self._features(index), passes, attempts, old[:2]))
        self._predictor.learn(results)

    def metrics(self) -> dict[str, float]:
        return self._figures | {"seen": len(self._observed) / len(self._problems)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "map": self._map,
            "order": self._order.state_dict(),
            "drawn": self._drawn,
            "step": self._step,
            "evidence": [[index, *evidence] for index, evidence in self._observed.items()],
            "predictor": self._predictor.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        refuse_if_changed(state["map"], self._map)
        self._order.load_state_dict(state["order"])
        self._drawn, self._step = state["drawn"], state["step"]
        self._observed = {index: Evidence(*evidence[:3]) for index, *evidence in state["evidence"]}
        if "predictor" in state:
            self._predictor.load_state_dict(state["predictor"])
        else:  # saved by a release that had none
            self._learn_from_some(list(self._observed))

    def _choose(self, candidates: list[int]) -> int:
        settings, share = self._settings, uniform(self._seed, "posterior", self._drawn)
        self._drawn += 1
        if share < settings.explore:
            return candidates[int(share / settings.explore * len(candidates))]
        sums = settings.weights(self._prospects @ self.beliefs(candidates).T).cumsum()
        return candidates[int(sums.searchsorted((share - settings.explore) / (1 - settings.explore) * sums[-1]))]

    def _evidence(self, index: int) -> Evidence:
        """What the problem's results are worth now."""
        passes, attempts, step = self._observed.get(index) or Evidence(*self._mapped[index].tolist())
        kept = self._fade ** (self._step - step)
        return Evidence(kept * passes, kept * attempts, self._step)

    def _read(self, index: int) -> Features:
        problem, column = self._problems[index], self._settings.share_by
        return features_of(problem, repr(value_at(problem.row, column)) if column else None)

    def _learn_from_some(self, indices: Sequence[int]) -> None:
        some = stream(self._seed, "first lessons").permutation(indices)[:_FIRST_LESSONS].tolist()
        self._predictor.learn([Result(self._features(index), *self._evidence(index)[:2]) for index in some])
