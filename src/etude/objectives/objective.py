"""An objective: advantage, estimator, surrogate and regularisers, joined into the terms of a loss."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from etude.core.advantages import Advantage
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.records import Group, Rollout
from etude.core.settings import Component
from etude.core.views import Parameters, View
from etude.models.readout import Scores
from etude.objectives.corrections import Correction
from etude.objectives.estimators import Estimate, Estimator, Exact
from etude.objectives.regularisers import Kl, LengthPenalty
from etude.objectives.surrogates import Clip, Surrogate, bounded_exp
from etude.objectives.terms import Loss, Term, Update

Reduction = Literal["token", "sequence", "sum", "constant"]


class Objective(Component):
    """A named objective is a subclass that changes these defaults. A recipe can change any of them again."""

    package: ClassVar[str] = "etude.objectives.named"
    supervised: ClassVar[bool] = False
    """Whether it trains on the task's worked solutions in place of samples."""

    advantage: Advantage = Advantage()
    estimator: Estimator = Exact()
    surrogate: Surrogate = Clip()
    reduction: Reduction = "token"
    """Divide the token losses by: all tokens; each row's tokens, then rows; rows; rows times `sampling.max_tokens`."""
    correction: Correction | None = None
    kl: Kl | None = None
    entropy_bonus: float = Field(0.0, ge=0)
    """Rewards each token's entropy, with this weight."""
    length_penalty: LengthPenalty | None = None
    mask_truncated: bool = False
    """Leave rollouts that were cut off out of the loss. They still count in their group's baseline."""
    max_mismatch: float | None = Field(None, gt=1)
    """Leave a rollout out of the loss if the mean of exp|sampler - old| over its tokens exceeds this."""
    on_policy: bool = False
    """Take the current log-probs, without gradient, for the old ones, so that every ratio is exactly 1."""
    epochs: int = Field(1, ge=1)
    """Passes over each batch of rollouts."""
    minibatches: int = Field(1, ge=1)
    """Optimiser updates in each pass. Groups stay whole."""

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.on_policy and self.epochs * self.minibatches > 1:
            raise ValueError("on_policy holds for one update a batch. Set it to false, or epochs and minibatches to 1.")
        if self.supervised and (self.length_penalty or self.advantage != Advantage(baseline="none", scale="none")):
            raise ValueError(f"{self.name} has no rewards for length_penalty or advantage to act on. Remove it.")
        needs_sampler: dict[str, object] = {"correction": self.correction, "max_mismatch": self.max_mismatch}
        needs_sampler["kl.sampled_from"] = self.kl is not None and self.kl.sampled_from == "sampler"
        for key, is_set in needs_sampler.items():
            if is_set and not self._scores_as_sampled:
                raise ValueError(f"{key} would do nothing: {self.name} has no sampler's log-probs to compare with.")
        return self

    @property
    def _scores_as_sampled(self) -> bool:
        return not self.supervised and not self.estimator.denoises

    def suited_to(self, denoises: bool) -> Self:
        """This objective for a diffusion model, or for an autoregressive one."""
        if self.estimator.denoises != denoises:
            kind, usual = ("a diffusion", "d1") if denoises else ("an autoregressive", "grpo")
            raise EtudeError(
                f"The objective {self.name}, with its {self.estimator.name} estimator, cannot train {kind} model. "
                f"Try objective.name={usual}."
            )
        return self

    @property
    def needs_reference(self) -> bool:
        return self.kl is not None

    def credit(self, groups: Sequence[Group], decoding: Decoding) -> list[Group]:
        """The groups with their rewards shaped and their advantages filled in."""
        if self.length_penalty:
            for rollout in (rollout for group in groups for rollout in group.judged):
                rollout.shaping["length"] = -self.length_penalty.of(rollout, decoding.max_tokens)
        return self.advantage.assign(groups)

    def updates(self, groups: Sequence[Group], decoding: Decoding, random: np.random.Generator) -> list[Update]:
        """The optimiser steps that a batch of credited groups feeds."""
        return [
            [term for place in minibatch for term in self.terms(groups[place], decoding, random)]
            for _ in range(self.epochs)
            for minibatch in np.array_split(random.permutation(len(groups)), self.minibatches)
        ]

    def terms(self, group: Group, decoding: Decoding, random: np.random.Generator) -> list[Term]:
        """A term for each rollout that counts in the loss."""
        return [
            self._term(rollout, advantage, decoding, random)
            for rollout, advantage in zip(group.rollouts, group.advantages, strict=True)
            if rollout.judged and any(rollout.trained) and not (self.mask_truncated and rollout.finish.truncated)
        ]

    def _term(self, rollout: Rollout, advantage: float, decoding: Decoding, random: np.random.Generator) -> Term:
        estimate = self.estimator.estimate(rollout, decoding.temperature, random)
        views = [replace(view, entropy=True) for view in estimate.views] if self.entropy_bonus else estimate.views
        needed = []
        if advantage or self.kl or self.entropy_bonus:
            needed = [Parameters.CURRENT, Parameters.OLD, *([Parameters.REFERENCE] if self.kl else [])]
        elif self.max_mismatch:
            needed = [Parameters.OLD]  # no gradient, but its mismatch decides whether it counts
        under = {parameters: [view.under(parameters) for view in views] for parameters in needed if views}
        loss = functools.partial(self._loss, rollout, advantage, decoding.max_tokens, estimate, under)
        return Term([view for views in under.values() for view in views], loss)

    def _loss(
        self,
        rollout: Rollout,
        advantage: float,
        max_tokens: int,
        estimate: Estimate,
        views: Mapping[Parameters, Sequence[View]],
        scores: Mapping[View, Scores],
    ) -> Loss:
        count = {"token": estimate.tokens, "constant": max_tokens}.get(self.reduction, 1)
        if not views:
            return Loss(count=count)
        estimates = {
            parameters: estimate.combine([scores[view].logprobs for view in own]) for parameters, own in views.items()
        }
        before = estimates[Parameters.OLD]
        current = estimates.get(Parameters.CURRENT, before)
        old = current.detach() if self.on_policy else before
        sampler = _sampler_logprobs(rollout, given=before) if self._scores_as_sampled else before
        gap = (sampler - before).abs()

        losses, metrics = self.surrogate.losses(current, old, advantage)
        if self._scores_as_sampled:
            metrics["sampler_gap"] = gap
        if self.correction:
            weights, metrics["is_oob_ratio"] = self.correction.weights(old, sampler)
            losses = losses * weights
        if self.kl:
            metrics["kl"] = self.kl.divergence(current, estimates[Parameters.REFERENCE])
            losses = losses + self.kl.weights(current, old, sampler) * metrics["kl"]
        total = losses.sum()
        if self.entropy_bonus:
            entropies = [entropy for view in views[Parameters.CURRENT] if (entropy := scores[view].entropy) is not None]
            total = total - self.entropy_bonus * torch.cat(entropies).sum()
        if self.reduction == "sequence":
            total = total / estimate.tokens
        if self.max_mismatch:
            kept = bounded_exp(gap).mean() <= self.max_mismatch
            return Loss(total * kept, count * kept, {**metrics, "mismatch_masked": ~kept})
        return Loss(total, count, metrics)


def _sampler_logprobs(rollout: Rollout, given: Tensor) -> Tensor:
    """The sampler's log-prob of each trained token. A token that was not sampled has no gap, and takes `given`."""
    recorded = torch.tensor([rollout.logprobs, rollout.sampled], dtype=torch.float32)
    logprobs, sampled = recorded[:, torch.tensor(rollout.trained)].to(given.device)
    return torch.where(sampled.bool(), logprobs, given)
