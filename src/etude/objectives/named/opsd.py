from pydantic import Field

from etude.core.advantages import Advantage, Best
from etude.objectives.estimators import Estimator, Hindsight
from etude.objectives.objective import Objective
from etude.objectives.surrogates import Divergence, Surrogate


class Opsd(Objective):
    """Distils a teacher that glimpses the end of a correct rollout into its states (d-OPSD, arXiv:2606.18195)."""

    name: str = "opsd"
    advantage: Advantage = Advantage(baseline="none", scale="none", best=Best())
    estimator: Estimator = Hindsight()
    surrogate: Surrogate = Divergence()
    mask_flat: bool = True
    slices: int = Field(4, ge=1)
