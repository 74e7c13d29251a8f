"""How a rollout's log-probability is estimated."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from etude.core.blocks import Denoising
from etude.core.records import Rollout, Tokens
from etude.core.settings import Component
from etude.core.views import MASK, View


@dataclass(frozen=True, slots=True)
class Estimate:
    """The current, old and reference weights all score these same views, so a ratio never holds two draws of noise."""

    views: list[View]
    tokens: int
    """What the rollout adds to a count of tokens."""
    combine: Callable[[list[Tensor]], Tensor] = torch.cat
    """From each view's log-probs to the estimate, one number per token."""


class Estimator(Component):
    denoises: ClassVar[bool] = True
    """Whether it is for diffusion models, or else autoregressive ones."""

    @abstractmethod
    def estimate(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> Estimate: ...


class Exact(Estimator):
    """An autoregressive model's log-probs, from one pass over the rollout."""

    denoises: ClassVar[bool] = False

    name: str = "exact"

    def estimate(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> Estimate:
        positions = tuple(np.flatnonzero(rollout.trained).tolist())
        targets = tuple(rollout.tokens[place] for place in positions)
        return Estimate([View(rollout.prompt, rollout.tokens, positions, targets, temperature)], len(positions))


class OneStep(Estimator):
    """Each answer token's log-prob with the whole canvas masked, at temperature 1 (d1, arXiv:2504.12216).

    A block-causal model sees the blocks before each token's own, as it does when it decodes.
    """

    name: str = "one_step"
    prompt_masking: float = Field(0.15, ge=0, lt=1)
    """The chance that each prompt token is masked too. At 0, a group shares its prompt and every epoch its view."""

    def estimate(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> Estimate:
        prompt = _masked(rollout.prompt, random.random(len(rollout.prompt)) < self.prompt_masking)
        everything = np.ones(len(rollout.extra(Denoising).canvas), bool)
        view = _noised_view(rollout, prompt, everything, np.flatnonzero(rollout.trained))
        return Estimate([view], len(view.positions))


class BernoulliElbo(Estimator):
    """Masks each position of the canvas with a chance t drawn for the row, and weights its log-prob by 1 / t.

    The stop tokens that pad the canvas are scored too, which is how a model learns to end.
    """

    name: str = "bernoulli_elbo"
    least_noise: float = Field(0.001, gt=0, le=1)
    """t is uniform between this and 1."""

    def estimate(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> Estimate:
        length = len(rollout.extra(Denoising).canvas)
        noise = self.least_noise + (1 - self.least_noise) * random.random()
        hidden = random.random(length) < noise
        views = [_noised_view(rollout, rollout.prompt, hidden, np.flatnonzero(hidden))] if hidden.any() else []
        return Estimate(views, length, lambda logprobs: logprobs[0] / noise)


def _noised_view(rollout: Rollout, prompt: Tokens, hidden: NDArray[np.bool_], scored: NDArray[np.intp]) -> View:
    trace = rollout.extra(Denoising)
    positions = tuple(scored.tolist())
    targets = tuple(trace.canvas[place] for place in positions)
    return View(
        prompt, _masked(trace.canvas, hidden), positions, targets, clean=trace.canvas, block_size=trace.block_size
    )


def _masked(tokens: Tokens, hidden: NDArray[np.bool_]) -> Tokens:
    return tuple(np.where(hidden, MASK, tokens).tolist())
