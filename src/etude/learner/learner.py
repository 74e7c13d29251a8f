"""Scores the views that an objective asks for, and steps the optimiser. It knows no objective."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from etude.core.views import Parameters, View
from etude.learner.micro_batches import Item, cut, default_budget
from etude.learner.optimizer import Optimizer, OptimizerSettings
from etude.models.policy import Policy
from etude.models.readout import Scores
from etude.objectives.terms import Deferred, Loss, Term, Update

_REFERENCE = "/reference"


class Learner:
    def __init__(
        self,
        policy: Policy,
        settings: OptimizerSettings,
        micro_batch_tokens: int | None,
        reference: Sequence[Tensor] | None = None,
    ) -> None:
        """`reference` holds the trained weights as they were at step 0, if any view will ask for them."""
        self.optimizer = Optimizer(policy.trained, settings)
        self._policy = policy
        self._micro_batch_tokens = micro_batch_tokens
        self._reference = dict(zip(policy.trained, reference, strict=True)) if reference else {}
        self._has_reference_moved = False

    def learn(self, updates: Sequence[Update], rate: float) -> dict[str, float]:
        """Makes the updates in order, and returns their metrics."""
        asked = self._score_fixed(view for update in updates for term in update for view in _asked(term))
        settled = [[term.settle(asked) if isinstance(term, Deferred) else term for term in each] for each in updates]
        # The first update's own pass gives the old scores of its views.
        free = {view.under(Parameters.OLD) for term in settled[0] for view in _current(term)}
        fixed = self._score_fixed(view for each in settled for term in each for view in term.views if view not in free)
        observed: dict[str, list[Tensor]] = defaultdict(list)
        losses, norms = [], []
        for number, update in enumerate(settled):
            parts = self._accumulate(update, fixed, still_old=number == 0)
            total, count = _sum(part.total for part in parts), _sum(part.count for part in parts)
            norms.append(self.optimizer.step(rate, count))
            losses.append(total / count if count else 0.0)
            for part in parts:
                for name, values in part.metrics.items():
                    observed[name].append(values.flatten())
        return {
            "loss": _finite_mean(losses),
            "grad_norm": _finite_mean(norms),
            "empty_updates": sum(norm == 0 for norm in norms),
            "nonfinite_updates": sum(not math.isfinite(norm) for norm in norms),
            **{name: torch.cat(values).float().mean().item() for name, values in observed.items()},
        }

    @torch.no_grad()
    def move_reference(self, share: float) -> None:
        """Moves the reference this share of the way to the present weights."""
        if share:
            for name, weight in self._reference.items():
                weight.lerp_(self._policy.trained[name], share)
            self._has_reference_moved = True

    def tensors(self) -> dict[str, Tensor]:
        """The optimiser's state, and the reference once it is no longer the model that the run started from."""
        moved = self._reference if self._has_reference_moved else {}
        return self.optimizer.tensors() | {name + _REFERENCE: weight for name, weight in moved.items()}

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self.optimizer.load_tensors({key: value for key, value in tensors.items() if not key.endswith(_REFERENCE)})
        self._has_reference_moved = any(key.endswith(_REFERENCE) for key in tensors)
        if self._has_reference_moved:
            for name, weight in self._reference.items():
                weight.copy_(tensors[name + _REFERENCE])

    @torch.no_grad()
    def _score_fixed(self, views: Iterable[View]) -> dict[View, Scores]:
        """Scores those of the views that are under the old or the reference weights."""
        distinct = dict.fromkeys(view for view in views if view.parameters is not Parameters.CURRENT)
        scores: dict[View, Scores] = {}
        for parameters, weights in ((Parameters.OLD, None), (Parameters.REFERENCE, list(self._reference.values()))):
            wanted = [view for view in distinct if view.parameters is parameters]
            assert not wanted or weights or parameters is Parameters.OLD, "the learner was given no reference"
            with self._policy.holding(weights) if weights else nullcontext():
                for batch in self._cut(wanted, lambda view: [view]):
                    scores |= zip(batch, self._policy.score(batch), strict=True)
        return scores

    def _accumulate(self, update: Sequence[Term], fixed: dict[View, Scores], still_old: bool) -> list[Loss]:
        """Adds up the gradient of the terms' totals, and returns their losses without it."""
        parts: list[Loss] = []
        for terms in self._cut(list(filter(_current, update)), _current):
            views = list(dict.fromkeys(view for term in terms for view in _current(term)))
            scores = dict(zip(views, self._policy.score(views), strict=True))
            if still_old:
                fixed |= {view.under(Parameters.OLD): score.detach() for view, score in scores.items()}
            losses = [term.loss(ChainMap(scores, fixed)) for term in terms]
            torch.stack([torch.as_tensor(loss.total) for loss in losses]).sum().backward()
            parts += map(_detached, losses)
        return parts + [term.loss(fixed) for term in update if not _current(term)]

    def _cut(self, items: Sequence[Item], views_of: Callable[[Item], Sequence[View]]) -> Iterator[list[Item]]:
        views = (view for item in items for view in views_of(item))
        budget = self._micro_batch_tokens or default_budget(views, self._policy.device.type)
        return cut(items, views_of, budget, self._policy.network.shares_prompts)


def _current(term: Term) -> list[View]:
    return [view for view in term.views if view.parameters is Parameters.CURRENT]


def _asked(term: Term | Deferred) -> Sequence[View]:
    return term.views if isinstance(term, Deferred) else ()


def _detached(loss: Loss) -> Loss:
    metrics: Mapping[str, Tensor] = {name: values.detach() for name, values in loss.metrics.items()}
    return Loss(torch.as_tensor(loss.total).detach(), loss.count, metrics)


def _sum(values: Iterable[Tensor | float]) -> float:
    return float(sum(values))


def _finite_mean(values: Sequence[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else 0.0
