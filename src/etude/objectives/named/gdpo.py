from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.estimators import Estimator, Quadrature
from etude.objectives.objective import Objective, Reduction
from etude.objectives.surrogates import Clip, Surrogate


class Gdpo(Objective):
    """One clipped ratio per rollout, from an ELBO by quadrature (arXiv:2510.08554)."""

    name: str = "gdpo"
    advantage: Advantage = Advantage(scale="none")
    estimator: Estimator = Quadrature()
    surrogate: Surrogate = Clip(low=0.5, high=0.5)
    reduction: Reduction = "sum"
    epochs: int = Field(12, ge=1)
