"""What every estimator gives, and the exact one of autoregressive models."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from etude.config.components import Component
from etude.core.needs import Needs
from etude.core.records import Rollout
from etude.core.replay import Routes, Supports
from etude.core.views import View
from etude.models.readout import Scores

Combine = Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True, slots=True)
class Estimate:
    """The current, old and reference weights all score these same views, so a ratio never holds two draws of noise."""

    views: list[View]
    tokens: int
    """What it adds to a count of tokens. One number for a whole sequence adds 1."""
    combine: Combine = torch.cat
    """From each view's log-probs to the estimate: a number for each token, or one for the sequence."""
    span: int = 1
    """How many positions each number sums over. Log-ratios are divided by it."""
    kl_weight: float = 1.0
    weights: Tensor | None = None
    """Of each number's loss."""
    advantage: float | None = None
    """In place of the rollout's."""
    upper: Combine | None = None
    """From the same log-probs to an upper bound."""
    old: "Estimate | None" = None
    """Other noise for the old weights, for those who ask for it."""
    teacher: Tensor | None = None
    """See `Row.teacher`."""
    is_separable: bool = False
    """Whether each view alone is an estimate of its own tokens, with the defaults above."""


@dataclass(frozen=True, slots=True)
class Lesson:
    """An estimate that can be made only once a teacher has scored its own view."""

    teacher: View
    estimate: Callable[[Scores], Estimate]


class Estimator(Component):
    denoises: ClassVar[bool] = True
    """Whether it is for diffusion models, or else autoregressive ones."""
    sums_tokens: ClassVar[bool] = False
    """Whether its numbers are sums over a whole canvas."""
    replays: ClassVar[bool] = False
    """Whether it reads the sampler's passes, which a worked solution lacks."""
    has_teacher: ClassVar[bool] = False

    @property
    def needs(self) -> Needs:
        return Needs()

    @abstractmethod
    def estimate(
        self, rollout: Rollout, temperature: float, random: np.random.Generator
    ) -> Sequence[Estimate | Lesson]:
        """One estimate, or several whose losses add up and so need not share a backward pass."""

    def estimate_group(
        self, rollouts: Sequence[Rollout], temperature: float, random: np.random.Generator
    ) -> Sequence[Sequence[Estimate | Lesson]]:
        """`estimate` for each rollout. An estimator that spreads its noise over a group does so here."""
        return [self.estimate(rollout, temperature, random) for rollout in rollouts]


class Exact(Estimator):
    """An autoregressive model's log-probs, from one pass over the rollout."""

    denoises: ClassVar[bool] = False
    needs: ClassVar[Needs] = Needs(supports=True)

    name: str = "exact"

    def estimate(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> list[Estimate]:
        [segment] = rollout.segments
        positions = tuple(np.flatnonzero(segment.trained).tolist())
        targets = tuple(segment.tokens[place] for place in positions)
        experts = segment.extras.get(Routes, Routes()).experts
        view = View(segment.prompt, segment.tokens, positions, targets, temperature, experts=experts)
        if supports := segment.extras.get(Supports):
            at = dict(zip(np.flatnonzero(segment.sampled).tolist(), supports.each, strict=True))
            view = replace(view, supports=tuple(at.get(place, b"") for place in positions))
        return [Estimate([view], len(positions))]
