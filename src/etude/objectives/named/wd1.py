from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.estimators import Estimator, OneStep
from etude.objectives.objective import Objective, Reduction
from etude.objectives.surrogates import Reinforce, Surrogate


class Wd1(Objective):
    """Weighted likelihood on d1's estimate, with no ratio and no reference (arXiv:2507.08838)."""

    name: str = "wd1"
    advantage: Advantage = Advantage(scale="none", softmax=True)
    estimator: Estimator = OneStep()
    surrogate: Surrogate = Reinforce()
    reduction: Reduction = "group"
    epochs: int = Field(12, ge=1)
