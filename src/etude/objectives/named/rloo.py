from etude.core.advantages import Advantage
from etude.objectives.objective import Objective, Reduction
from etude.objectives.surrogates import Reinforce, Surrogate


class Rloo(Objective):
    """REINFORCE on the whole completion, against the mean of the other rollouts (arXiv:2402.14740)."""

    name: str = "rloo"
    advantage: Advantage = Advantage(baseline="leave_one_out", scale="none")
    surrogate: Surrogate = Reinforce()
    reduction: Reduction = "sum"
