"""Scores the views that an objective asks for, and steps the optimiser. It knows no objective."""

import math
import warnings
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from etude.core.records import with_metrics
from etude.core.views import Parameters, View
from etude.learner.micro_batches import Passes, divide
from etude.learner.optimizer import Optimizer, OptimizerSettings, Reference
from etude.models.hardware import enter_device
from etude.models.policy import Policy
from etude.models.readout import Scores
from etude.objectives.terms import Deferred, Loss, Term, Update, joined

_IDLE_VIEW = View(prompt=(0, 0), tokens=(0,), positions=(0,), targets=(0,))
_IDLE_TERM = Term([_IDLE_VIEW], lambda scores: Loss(0 * scores[_IDLE_VIEW].logprobs.sum()))


class Learner:
    def __init__(
        self,
        policy: Policy,
        settings: OptimizerSettings,
        micro_batch_tokens: int | None,
        reference: Sequence[Tensor] | None = None,
        versions_kept: int = 0,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        """`reference` holds the trained weights as they were at step 0, if any view will ask for them.

        With `versions_kept`, the old weights of a late batch are those that sampled it, which is how a ratio corrects
        for lag where the sampler has no log-probs to compare with.
        """
        self.optimizer = Optimizer(policy.trained, settings, policy.ranks)
        self.reference = Reference(policy, reference or ())
        self._policy, self._ranks = policy, policy.ranks
        self._passes = Passes(policy, micro_batch_tokens, warn)
        self._past: deque[Sequence[Tensor]] = deque(maxlen=versions_kept)

    def learn(self, updates: Sequence[Update], rate: float, lag: int = 0) -> dict[str, float]:
        """Makes the updates in order, and returns their metrics. Every process is given all, and computes a share."""
        policy, ranks = self._policy, self._ranks
        enter_device(policy.device)
        old = self._past[-lag] if lag and self._past else None
        if self._past.maxlen:
            self._past.append(policy.copy_weights())
        own = [divide(update, ranks.size, policy.network.shares_prompts)[ranks.rank] for update in updates]

        asked = self._score_fixed((view for update in own for term in update for view in _asked(term)), old)
        settled = [[term.settle(asked) if isinstance(term, Deferred) else term for term in each] for each in own]
        free = set() if old else _given_by_own_pass(settled[0])
        views = (view for update in settled for term in update for view in term.views)
        fixed = self._score_fixed((view for view in views if view not in free), old)

        tallies, norms = [], []
        for number, update in enumerate(settled):
            losses = self._accumulate(update, fixed, still_old=number == 0 and not old)
            tallies.append(sum(ranks.gather(Tally.of(losses)), Tally()))
            norms.append(self.optimizer.step(rate, tallies[-1].count))
        figures = {
            "loss": _finite_mean([tally.total / tally.count if tally.count else 0.0 for tally in tallies]),
            "grad_norm": _finite_mean(norms),
            "empty_updates": sum(norm == 0 for norm in norms),
            "nonfinite_updates": sum(not math.isfinite(norm) for norm in norms),
        }
        return with_metrics(figures, sum(tallies, Tally()).means())

    @torch.no_grad()
    def _score_fixed(self, views: Iterable[View], old: Sequence[Tensor] | None) -> dict[View, Scores]:
        """Scores those of the views that are under the old or the reference weights."""
        distinct = dict.fromkeys(view for view in views if view.parameters is not Parameters.CURRENT)
        scores: dict[View, Scores] = {}
        for parameters, weights in ((Parameters.OLD, old), (Parameters.REFERENCE, self.reference.weights)):
            wanted = [view for view in distinct if view.parameters is parameters]
            assert not wanted or weights or parameters is Parameters.OLD, "the learner was given no reference"
            is_read = wanted or self._policy.sharding  # the other processes read this one's slices
            with self._policy.holding(weights) if weights and is_read else nullcontext():
                scored = self._passes.make(self._policy.score, wanted, lambda view: [view], _IDLE_VIEW)
            scores |= zip(wanted, scored, strict=False)  # any idle passes come last
        return scores

    def _accumulate(self, update: Sequence[Term], fixed: dict[View, Scores], still_old: bool) -> list[Loss]:
        """Adds up the gradient of the terms' totals, and returns their losses without it."""

        def go_backward(terms: Sequence[Term]) -> list[Loss]:
            views = list(dict.fromkeys(view for term in terms for view in _current(term)))
            scores = dict(zip(views, self._policy.score(views), strict=True))
            if still_old:
                fixed.update({view.under(Parameters.OLD): score.detach() for view, score in scores.items()})
            losses = [term.loss(ChainMap(scores, fixed)) for term in terms]
            torch.stack([torch.as_tensor(loss.total) for loss in losses]).sum().backward()
            return list(map(_detached, losses))

        losses = self._passes.make(go_backward, list(filter(_current, update)), _current, _IDLE_TERM)
        return losses + [term.loss(fixed) for term in update if not _current(term)]


def _current(term: Term) -> list[View]:
    return [view for view in term.views if view.parameters is Parameters.CURRENT]


def _given_by_own_pass(first: Sequence[Term]) -> set[View]:
    """The old views that the first update's passes score, unless a term would need one before its pass."""
    own = [{view.under(Parameters.OLD) for view in _current(term)} for term in first]
    borrowed = (set(term.views) - views for term, views in zip(first, own, strict=True) if views)
    return set().union(*own).difference(*borrowed)


def _asked(term: Term | Deferred) -> Sequence[View]:
    return term.views if isinstance(term, Deferred) else ()


def _detached(loss: Loss) -> Loss:
    metrics: Mapping[str, Tensor] = {name: values.detach() for name, values in loss.metrics.items()}
    return Loss(torch.as_tensor(loss.total).detach(), loss.count, metrics)


def _finite_mean(values: Sequence[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else 0.0


# Losses as plain sums, which add up over passes and processes.


@dataclass(frozen=True)
class Tally:
    total: float = 0.0
    count: float = 0.0
    metrics: dict[str, tuple[float, int]] = field(default_factory=dict)
    """For each, the sum of its elements and their number."""

    @classmethod
    def of(cls, losses: Sequence[Loss]) -> "Tally":
        loss = joined(losses)
        metrics = {name: (values.float().sum().item(), values.numel()) for name, values in loss.metrics.items()}
        return cls(float(loss.total), float(loss.count), metrics)

    def __add__(self, other: "Tally") -> "Tally":
        metrics = dict(self.metrics)
        for name, (total, count) in other.metrics.items():
            total_before, count_before = metrics.get(name, (0.0, 0))
            metrics[name] = (total_before + total, count_before + count)
        return Tally(self.total + other.total, self.count + other.count, metrics)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.metrics.items() if count}
