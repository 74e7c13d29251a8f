"""An objective: advantage, estimator, surrogate and regularisers, joined into the terms of a loss."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from etude.config.components import Component
from etude.core.advantages import Advantage
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.needs import Needs
from etude.core.records import Group, Rollout
from etude.core.views import Parameters, View
from etude.models.readout import Scores
from etude.objectives.estimators import Estimate, Estimator, Exact, Lesson
from etude.objectives.regularisers import Correction, Kl, LengthPenalty, ReferenceSync
from etude.objectives.share import Read, Share, Views
from etude.objectives.surrogates import Clip, Row, Surrogate, bounded_exp
from etude.objectives.terms import Deferred, Loss, Term, Update, joined

Reduction = Literal["token", "sequence", "sum", "constant", "group"]


class Objective(Component):
    """A named objective is a subclass that changes these defaults. A recipe can change any of them again."""

    package: ClassVar[str] = "etude.objectives.named"
    supervised: ClassVar[bool] = False
    """Whether it trains on the task's worked solutions in place of samples."""

    advantage: Advantage = Advantage()
    estimator: Estimator = Exact()
    surrogate: Surrogate = Clip()
    reduction: Reduction = "token"
    """Divide by: all tokens; each row's tokens, then rows; rows; rows times their token limit; groups."""
    correction: Correction | None = None
    kl: Kl | None = None
    reference_sync: ReferenceSync | None = None
    entropy_bonus: float = Field(0.0, ge=0)
    """Rewards each token's entropy, with this weight."""
    length_penalty: LengthPenalty | None = None
    mask_truncated: bool = False
    """Leave rollouts that were cut off out of the loss. They still count in their group's baseline."""
    mask_flat: bool = False
    """Leave rollouts with no advantage out of the loss, its denominator included."""
    max_mismatch: float | None = Field(None, gt=1)
    """Leave a rollout out of the loss if the mean of exp|sampler - old| over its tokens exceeds this."""
    on_policy: bool = False
    """Take the current log-probs, without gradient, for the old ones, so that every ratio is exactly 1."""
    epochs: int = Field(1, ge=1)
    """Passes over each batch of rollouts."""
    minibatches: int = Field(1, ge=1)
    """Optimiser updates in each pass. Groups stay whole."""
    slices: int = Field(1, ge=1)
    """Cuts each of those updates again, into runs of each group's consecutive states or rollouts."""

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.on_policy and self.epochs * self.minibatches * self.slices > 1:
            raise ValueError("on_policy holds for one update a batch. Set it to false, or epochs and the like to 1.")
        if self.reference_sync and not self.needs_reference:
            raise ValueError(f"reference_sync would do nothing: {self.name} has no reference without a kl.")
        if self.estimator.has_teacher != self.surrogate.needs_teacher:
            raise ValueError("the divergence surrogate and the hindsight estimator work only together.")
        if self.estimator.has_teacher and self.kl:
            raise ValueError("the teacher is the reference already. Remove kl.")
        if self.estimator.sums_tokens and self.kl and self.kl.form == "k3":
            raise ValueError(f"k3 of {self.estimator.name}'s sum over the canvas would overflow. Set kl.form=k2.")
        if self.supervised and self.estimator.replays:
            raise ValueError(f"{self.name} samples nothing, so {self.estimator.name} has no passes to score.")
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

    @property
    def _needs_old(self) -> bool:
        return self.surrogate.needs_old or self._scores_as_sampled or bool(self.kl and self.kl.sampled_from)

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
        return self.kl is not None or self.estimator.has_teacher

    @property
    def needs(self) -> Needs:
        return replace(self.estimator.needs, until_correct=self.advantage.best is not None)

    def reference_share(self, step: int) -> float:
        """How far the reference moves towards the policy after this step."""
        sync = self.reference_sync
        return sync.share if sync and step % sync.every == 0 else 0.0

    def credit(self, groups: Sequence[Group], decoding: Decoding) -> list[Group]:
        """The groups with their rewards shaped and their advantages filled in."""
        if self.length_penalty:
            for rollout in (rollout for group in groups for rollout in group.judged):
                rollout.shaping["length"] = -self.length_penalty.of(rollout, _limit(rollout, decoding))
        return self.advantage.assign(groups)

    def updates(self, groups: Sequence[Group], decoding: Decoding, random: np.random.Generator) -> list[Update]:
        """The optimiser steps that a batch of credited groups feeds."""
        updates: list[Update] = []
        for _ in range(self.epochs):
            for minibatch in np.array_split(random.permutation(len(groups)), self.minibatches):
                sliced = [_slices(self.terms(groups[place], decoding, random), self.slices) for place in minibatch]
                updates += ([term for slices in sliced for term in slices[index]] for index in range(self.slices))
        return updates

    def terms(self, group: Group, decoding: Decoding, random: np.random.Generator) -> list[Term | Deferred]:
        """The group's loss, cut as finely as the surrogate allows."""
        counted = [pair for pair in zip(group.rollouts, group.advantages, strict=True) if self._counts(*pair)]
        estimated = self.estimator.estimate_group([rollout for rollout, _ in counted], decoding.temperature, random)
        shares, lessons = [], []
        for (rollout, advantage), whole in zip(counted, estimated, strict=True):
            estimates = [part for estimate in whole for part in self._split(estimate)]
            tokens = sum(each.tokens if isinstance(each, Estimate) else 1 for each in estimates)
            count = {"constant": _limit(rollout, decoding), "group": 1 / len(counted)}.get(self.reduction, 1)
            for estimate in estimates:
                share = functools.partial(Share, rollout, advantage, count / len(estimates), tokens)
                if isinstance(estimate, Lesson):
                    lessons.append(Deferred([estimate.teacher], functools.partial(self._taught, share, estimate)))
                else:
                    shares.append(share(estimate))
        together = [shares] if self.surrogate.couples == "group" and shares else [[share] for share in shares]
        return [*map(self._term, together), *lessons]

    def _counts(self, rollout: Rollout, advantage: float) -> bool:
        is_dropped = (self.mask_truncated and rollout.finish.truncated) or (self.mask_flat and not advantage)
        return rollout.judged and any(rollout.trained) and not is_dropped

    def _split(self, estimate: Estimate | Lesson) -> Sequence[Estimate | Lesson]:
        """Views need not share a backward pass if each token has its own log-prob and its own loss."""
        if isinstance(estimate, Estimate) and estimate.is_separable and self.surrogate.couples == "token":
            return [Estimate([view], len(view.positions)) for view in estimate.views]
        return [estimate]

    def _taught(self, share: Callable[[Estimate], Share], lesson: Lesson, scores: Mapping[View, Scores]) -> Term:
        return self._term([share(lesson.estimate(scores[lesson.teacher]))])

    def _term(self, shares: Sequence[Share]) -> Term:
        needed = []
        has_signal = any(share.advantage for share in shares) or not self.surrogate.needs_advantage
        if has_signal or self.kl or self.entropy_bonus:
            needed = [Parameters.CURRENT, *[Parameters.OLD] * self._needs_old, *[Parameters.REFERENCE] * bool(self.kl)]
        elif self.max_mismatch:
            needed = [Parameters.OLD]  # no gradient, but its mismatch decides whether it counts
        views = [{kind: self._views(share, kind) for kind in needed if share.estimate.views} for share in shares]
        every_view = [view for under in views for own in under.values() for view in own]
        return Term(every_view, functools.partial(self._loss, shares, views))

    def _views(self, share: Share, parameters: Parameters) -> list[View]:
        views = share.under(parameters).views
        # The KL term compares whole distributions. Within the support, a policy that has collapsed onto one token
        # would seem equal to its reference, since both give that token probability 1 there.
        if parameters is Parameters.REFERENCE:
            views = [replace(view, supports=()) for view in views]
        elif self.kl:
            views = [replace(view, untruncated=bool(view.supports)) for view in views]
        return [replace(view, parameters=parameters, entropy=bool(self.entropy_bonus)) for view in views]

    def _loss(self, shares: Sequence[Share], views: Sequence[Views], scores: Mapping[View, Scores]) -> Loss:
        read = {
            share: {kind: [scores[view] for view in own] for kind, own in under.items()}
            for share, under in zip(shares, views, strict=True)
            if under
        }
        rows = self.surrogate.reweigh([share.row(own, self.on_policy) for share, own in read.items()]) if read else []
        losses = [self._row_loss(share, row, own) for (share, own), row in zip(read.items(), rows, strict=True)]
        return joined([*losses, *(Loss(count=self._count(share)) for share in shares if share not in read)])

    def _count(self, share: Share) -> float:
        return share.estimate.tokens if self.reduction == "token" else share.count

    def _row_loss(self, share: Share, row: Row, read: Read) -> Loss:
        estimate, count = share.estimate, self._count(share)
        before = share.combined(read, Parameters.OLD) if self.on_policy and self._needs_old else row.old
        sampler = _sampler_logprobs(share.rollout, given=before) if self._scores_as_sampled else before

        losses, metrics = self.surrogate.losses(row)
        if self._scores_as_sampled:
            metrics["sampler_gap"] = (sampler - before).abs()
        if self.correction:
            weights, metrics["is_oob_ratio"] = self.correction.weights(row.old, sampler)
            losses = losses * weights
        if self.kl:
            current = share.untruncated(read) if estimate.views[0].supports else row.current
            divergence = self.kl.divergence(current, share.combined(read, Parameters.REFERENCE), row.span)
            metrics["kl"] = estimate.kl_weight * divergence
            losses = losses + self.kl.weights(row.current, row.old, sampler) * metrics["kl"]
        total = losses.sum() if estimate.weights is None else losses @ estimate.weights.to(losses.device)
        if self.entropy_bonus:
            entropies = [each.entropy for each in read[Parameters.CURRENT] if each.entropy is not None]
            total = total - self.entropy_bonus * torch.cat(entropies).sum()
        if self.reduction == "sequence":
            total = total / share.row_tokens
        if self.max_mismatch:
            kept = bounded_exp(metrics["sampler_gap"]).mean() <= self.max_mismatch
            return Loss(total * kept, count * kept, {**metrics, "mismatch_masked": ~kept})
        return Loss(total, count, metrics)


def _limit(rollout: Rollout, decoding: Decoding) -> int:
    """The most tokens that the rollout could have sampled. `max_tokens` limits only one reply of an episode."""
    return rollout.budget or decoding.max_tokens


def _slices(terms: Sequence[Term | Deferred], count: int) -> list[Sequence[Term | Deferred]]:
    bounds = [math.ceil(len(terms) * index / count) for index in range(count + 1)]
    return [terms[start:end] for start, end in itertools.pairwise(bounds)]


def _sampler_logprobs(rollout: Rollout, given: Tensor) -> Tensor:
    """The sampler's log-prob of each trained token. A token that was not sampled has no gap, and takes `given`."""
    recorded = torch.tensor([rollout.logprobs, rollout.sampled], dtype=torch.float32)
    logprobs, sampled = recorded[:, torch.tensor(rollout.trained)].to(given.device)
    return torch.where(sampled.bool(), logprobs, given)
