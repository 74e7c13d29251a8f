from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.estimators import Coupled, Estimator
from etude.objectives.objective import Objective, Reduction
from etude.objectives.regularisers import Kl
from etude.objectives.surrogates import SquaredError, Surrogate


class Gdsd(Objective):
    """Distils the old denoiser, tilted by the advantage, into the current one (arXiv:2605.29398)."""

    name: str = "gdsd"
    advantage: Advantage = Advantage(baseline="leave_one_out", scale="none")
    estimator: Estimator = Coupled(weighted=False, pooled=False)
    surrogate: Surrogate = SquaredError()
    reduction: Reduction = "sum"
    kl: Kl | None = Kl(beta=1e-3, form="k2")
    epochs: int = Field(8, ge=1)
