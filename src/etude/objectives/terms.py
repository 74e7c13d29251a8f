"""The form in which an objective hands its loss to the learner."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from etude.core.views import View
from etude.models.readout import Scores


@dataclass(frozen=True, slots=True)
class Loss:
    """An update's loss is the sum of its terms' totals over the sum of their counts.

    The division comes after the last backward pass. So no way of cutting an update into micro-batches can change its
    gradient, and a count may depend on log-probs without a pass of its own.
    """

    total: Tensor | float = 0.0
    count: Tensor | float = 0.0
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Each is reported as the mean of its elements over the step."""


def sum_losses(losses: Sequence[Loss]) -> Loss:
    if len(losses) == 1:
        return losses[0]
    metrics = defaultdict(list)
    for loss in losses:
        for name, values in loss.metrics.items():
            metrics[name].append(values.flatten())
    total, count = sum(loss.total for loss in losses), sum(loss.count for loss in losses)
    return Loss(total, count, {name: torch.cat(values) for name, values in metrics.items()})


@dataclass(frozen=True, slots=True)
class Term:
    """A part of the loss that cannot be split further: its views go through one backward pass."""

    views: Sequence[View]
    loss: Callable[[Mapping[View, Scores]], Loss]


@dataclass(frozen=True, slots=True)
class LazyTerm:
    """A term that can be built only once `views` are scored, as a student's needs its teacher's scores."""

    views: Sequence[View]
    """Under the old or the reference weights."""
    build: Callable[[Mapping[View, Scores]], Term]


Update = Sequence[Term | LazyTerm]
"""The terms of one optimiser step."""
