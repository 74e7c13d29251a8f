from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.estimators import Coupled, Estimator
from etude.objectives.objective import Objective, Reduction
from etude.objectives.regularisers import Kl


class Espo(Objective):
    """One clipped ratio per rollout, from an ELBO on complementary masks (arXiv:2512.03759)."""

    name: str = "espo"
    advantage: Advantage = Advantage(baseline="leave_one_out", scale="none")
    estimator: Estimator = Coupled()
    reduction: Reduction = "sum"
    kl: Kl | None = Kl(beta=1e-3, form="k2")
    epochs: int = Field(8, ge=1)
