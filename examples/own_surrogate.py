"""A surrogate of your own, with a setting of its own:

etude train quickstart objective.surrogate.name=examples/own_surrogate.py:Penalised objective.epochs=2
"""

from torch import Tensor

from etude.objectives.surrogates import Surrogate, bounded_exp


class Penalised(Surrogate):
    """In place of a clip, a cost that grows as the ratio leaves 1."""

    radius: float = 0.2
    """The loss is least when the ratio has moved this far in the advantage's direction."""

    def losses(self, current: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, dict[str, Tensor]]:
        drift = bounded_exp(current - old) - 1
        return -advantage * drift + abs(advantage) * drift.square() / (2 * self.radius), {"drift": drift.abs()}
