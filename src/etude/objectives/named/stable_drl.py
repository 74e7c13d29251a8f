from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.estimators import BlockBounds, Estimator
from etude.objectives.objective import Objective, Reduction
from etude.objectives.surrogates import Sandwich, Surrogate


class StableDrl(Objective):
    """SPG's bounds, weighted by capped ratios that sum to 1 in each group (arXiv:2603.06743)."""

    name: str = "stable_drl"
    advantage: Advantage = Advantage(scale="none")
    estimator: Estimator = BlockBounds()
    surrogate: Surrogate = Sandwich()
    reduction: Reduction = "group"
    epochs: int = Field(2, ge=1)
