"""A surrogate of your own, with a setting of its own:

etude train quickstart objective.surrogate.name=examples/own_surrogate.py:Penalised objective.epochs=2
"""

from torch import Tensor

from etude import Surrogate, SurrogateRow


class Penalised(Surrogate):
    """In place of a clip, a cost that grows as the ratio leaves 1."""

    radius: float = 0.2
    """The loss is least when the ratio has moved this far in the advantage's direction."""

    def losses(self, row: SurrogateRow) -> tuple[Tensor, dict[str, Tensor]]:
        drift = row.ratio - 1
        cost = abs(row.advantage) * drift.square() / (2 * self.radius)
        return -row.advantage * drift + cost, {"drift": drift.abs()}
