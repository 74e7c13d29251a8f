"""Losses as plain sums, which add up over passes and processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from etude.objectives.terms import Loss, joined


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
