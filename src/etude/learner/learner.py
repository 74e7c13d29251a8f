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
from etude.learner.micro_batches import MicroBatcher
from etude.learner.optimizer import Optimizer, OptimizerSettings, Reference
from etude.learner.shares import Shares
from etude.models.hardware import enter_device
from etude.models.policy import Policy
from etude.models.readout import Scores
from etude.objectives.terms import LazyTerm, Loss, Term, Update, sum_losses

# With sharded weights all processes must make equally many passes. One that has run out of work passes these.
_IDLE_VIEW = View(prompt=(0, 0), tokens=(0,), positions=(0,), targets=(0,))
_IDLE_TERM = Term([_IDLE_VIEW], lambda scores: Loss(0 * scores[_IDLE_VIEW].logprobs.sum()))


@dataclass(frozen=True)
class LossTotals:
    """Losses as plain numbers, which add up over micro-batches and processes."""

    total: float = 0.0
    count: float = 0.0
    metrics: dict[str, tuple[float, int]] = field(default_factory=dict)
    """For each, the sum of its elements and their number."""

    @classmethod
    def of(cls, losses: Sequence[Loss]) -> "LossTotals":
        loss = sum_losses(losses)
        metrics = {name: (values.float().sum().item(), values.numel()) for name, values in loss.metrics.items()}
        return cls(float(loss.total), float(loss.count), metrics)

    def __add__(self, other: "LossTotals") -> "LossTotals":
        metrics = dict(self.metrics)
        for name, (total, count) in other.metrics.items():
            total_before, count_before = metrics.get(name, (0.0, 0))
            metrics[name] = (total_before + total, count_before + count)
        return LossTotals(self.total + other.total, self.count + other.count, metrics)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.metrics.items() if count}


class Learner:
    """Owns the optimiser and the reference weights, and turns each update's terms into one optimiser step."""

    def __init__(
        self,
        policy: Policy,
        settings: OptimizerSettings,
        micro_batch_tokens: int | None,
        reference: Sequence[Tensor] | None = None,
        versions_kept: int = 0,
        warn: Callable[[str], None] = warnings.warn,
        teacher: Callable[[Sequence[View]], list[Scores]] | None = None,
    ) -> None:
        """`reference` holds the trained weights as they were at step 0, if any view will ask for them.

        With `versions_kept`, the old weights of a late batch are those that sampled it, which is how a ratio corrects
        for lag where the sampler has no log-probs to compare with.
        """
        self.optimizer = Optimizer(policy.trained, settings, policy.ranks, policy.sharding)
        self.shares = Shares.of(policy)
        self.reference = Reference(policy, reference or ())
        self._policy, self._ranks, self._teacher = policy, policy.ranks, teacher
        self._micro_batcher = MicroBatcher(policy, micro_batch_tokens, warn)
        self._past: deque[Sequence[Tensor]] = deque(maxlen=versions_kept)

    def learn(self, updates: Sequence[Update], rate: float, lag: int = 0) -> dict[str, float]:
        """Makes the updates in order, and returns their metrics. Each process is given its own share of the terms."""
        policy, ranks = self._policy, self._ranks
        enter_device(policy.device)
        old = self._past[-lag] if lag and self._past else None
        if self._past.maxlen:
            self._past.append(policy.copy_weights())

        # A lazy term is built from a teacher's scores, so those come first.
        lazy = (term for update in updates for term in update if isinstance(term, LazyTerm))
        teacher_scores = self._score_fixed((view for term in lazy for view in term.views), old)
        built = [[own.build(teacher_scores) if isinstance(own, LazyTerm) else own for own in each] for each in updates]
        # The other weights' views are scored once for all the updates, before the first changes the weights.
        free = set() if old else _old_views_for_free(built[0])
        views = (view for update in built for term in update for view in term.views)
        fixed = self._score_fixed((view for view in views if view not in free), old)

        totals, norms = [], []
        for number, update in enumerate(built):
            losses = self._accumulate(update, fixed, weights_are_old=number == 0 and not old)
            totals.append(sum(ranks.gather(LossTotals.of(losses))[:: self.shares.tensor], LossTotals()))
            norms.append(self.optimizer.step(rate, totals[-1].count))
        figures = {
            "loss": _finite_mean([each.total / each.count if each.count else 0.0 for each in totals]),
            "grad_norm": _finite_mean(norms),
            "empty_updates": sum(norm == 0 for norm in norms),
            "nonfinite_updates": sum(not math.isfinite(norm) for norm in norms),
        }
        return with_metrics(figures, sum(totals, LossTotals()).means())

    @torch.no_grad()
    def _score_fixed(self, views: Iterable[View], old: Sequence[Tensor] | None) -> dict[View, Scores]:
        """Scores those of the views that are under the old, the reference or the teacher's weights."""
        distinct = dict.fromkeys(view for view in views if view.parameters is not Parameters.CURRENT)
        scores: dict[View, Scores] = {}
        for parameters, weights in ((Parameters.OLD, old), (Parameters.REFERENCE, self.reference.weights)):
            wanted = [view for view in distinct if view.parameters is parameters]
            assert not wanted or weights or parameters is Parameters.OLD, "the learner was given no reference"
            is_read = wanted or self._policy.sharding  # the other processes read this one's slices
            with self._policy.holding(weights) if weights and is_read else nullcontext():
                scored = self._micro_batcher.run(self._policy.score, wanted, lambda view: [view], _IDLE_VIEW)
            scores |= zip(wanted, scored, strict=False)  # any idle passes come last
        if taught := [view for view in distinct if view.parameters is Parameters.TEACHER]:
            assert self._teacher, "the learner was given no teacher"
            scores |= zip(taught, self._teacher(taught), strict=True)
        return scores

    def _accumulate(self, update: Sequence[Term], fixed: dict[View, Scores], weights_are_old: bool) -> list[Loss]:
        """Adds up the gradient of the terms' totals, and returns their losses without it."""

        def backward(terms: Sequence[Term]) -> list[Loss]:
            views = list(dict.fromkeys(view for term in terms for view in _current_views(term)))
            scores = dict(zip(views, self._policy.score(views), strict=True))
            if weights_are_old:
                fixed.update({view.under(Parameters.OLD): score.detach() for view, score in scores.items()})
            losses = [term.loss(ChainMap(scores, fixed)) for term in terms]
            torch.stack([torch.as_tensor(loss.total) for loss in losses]).sum().backward()
            return list(map(_detached, losses))

        losses = self._micro_batcher.run(backward, list(filter(_current_views, update)), _current_views, _IDLE_TERM)
        return losses + [term.loss(fixed) for term in update if not _current_views(term)]


def _current_views(term: Term) -> list[View]:
    return [view for view in term.views if view.parameters is Parameters.CURRENT]


def _old_views_for_free(first: Sequence[Term]) -> set[View]:
    """The old views that need no pass of their own, since the first update's weights are the old ones.

    A view is left out if a term would need it before the pass that scores it.
    """
    own = [{view.under(Parameters.OLD) for view in _current_views(term)} for term in first]
    borrowed = (set(term.views) - views for term, views in zip(first, own, strict=True) if views)
    return set().union(*own).difference(*borrowed)


def _detached(loss: Loss) -> Loss:
    metrics: Mapping[str, Tensor] = {name: values.detach() for name, values in loss.metrics.items()}
    return Loss(torch.as_tensor(loss.total).detach(), loss.count, metrics)


def _finite_mean(values: Sequence[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else 0.0
