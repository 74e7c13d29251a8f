"""A rollout's share of a loss, from the scores of its views to the row that a surrogate sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from etude.core.records import Rollout
from etude.core.views import Parameters, View
from etude.models.readout import Scores
from etude.objectives.estimators import Estimate
from etude.objectives.surrogates import Row

Views = Mapping[Parameters, Sequence[View]]
Read = Mapping[Parameters, Sequence[Scores]]


@dataclass(frozen=True, slots=True, eq=False)
class Share:
    """One estimate of a rollout, and what the loss needs to know of the whole."""

    rollout: Rollout
    row_advantage: float
    count: float
    """Its part of the rollout's count, unless tokens are counted."""
    row_tokens: int
    estimate: Estimate

    @property
    def advantage(self) -> float:
        return self.row_advantage if self.estimate.advantage is None else self.estimate.advantage

    def under(self, parameters: Parameters) -> Estimate:
        return (parameters is Parameters.OLD and self.estimate.old) or self.estimate

    def combined(self, read: Read, parameters: Parameters) -> Tensor:
        return self.under(parameters).combine([each.logprobs for each in read[parameters]])

    def untruncated(self, read: Read) -> Tensor:
        """The current estimate over the whole vocabulary, whatever sampling kept of it."""
        scores = read[Parameters.CURRENT]
        return self.estimate.combine([own.logprobs if own.untruncated is None else own.untruncated for own in scores])

    def row(self, read: Read, on_policy: bool) -> Row:
        estimate, newest = self.estimate, Parameters.CURRENT if Parameters.CURRENT in read else Parameters.OLD
        current = self.combined(read, newest)
        old = current.detach() if on_policy or Parameters.OLD not in read else self.combined(read, Parameters.OLD)
        upper = estimate.upper([each.logprobs for each in read[newest]]) if estimate.upper else None
        return Row(current, old, self.advantage, sum(self.rollout.trained), estimate.span, upper, estimate.teacher)
