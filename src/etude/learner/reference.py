"""The weights that a KL term or a teacher reads."""

from collections.abc import Sequence

from torch import Tensor

from etude.models.policy import Policy
from etude.models.sharding import own_slice, placed_like


class Reference:
    """The trained weights of step 0. Until they move, a checkpoint need not hold them."""

    def __init__(self, policy: Policy, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self._trained = policy.trained
        self._has_moved = False

    def move(self, share: float) -> None:
        """This share of the way to the policy's present weights."""
        if share:
            for weight, trained in zip(self.weights, self._trained.values(), strict=True):
                weight.lerp_(own_slice(trained), share)
            self._has_moved = True

    def tensors(self) -> dict[str, Tensor]:
        pairs = zip(self._trained.items(), self.weights, strict=True) if self._has_moved else ()
        return {name: placed_like(trained, weight) for (name, trained), weight in pairs}

    def allocate(self) -> None:
        """Has `tensors` give the weights, for saved ones to be read into."""
        self._has_moved = True
