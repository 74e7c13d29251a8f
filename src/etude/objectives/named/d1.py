from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.estimators import Estimator, OneStep
from etude.objectives.objective import Objective
from etude.objectives.regularisers import Kl
from etude.objectives.surrogates import Clip, Surrogate


class D1(Objective):
    """diffu-GRPO: GRPO on a one-step estimate, with a fresh prompt mask for each update (arXiv:2504.12216)."""

    name: str = "d1"
    advantage: Advantage = Advantage(scale="none")
    estimator: Estimator = OneStep()
    surrogate: Surrogate = Clip(low=0.5, high=0.5)
    kl: Kl | None = Kl(beta=0.04)
    epochs: int = Field(12, ge=1)
