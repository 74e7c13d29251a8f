from etude.objectives.objective import Objective, Reduction
from etude.objectives.surrogates import Clip, Surrogate


class Gspo(Objective):
    """One ratio per rollout, tightly clipped (arXiv:2507.18071)."""

    name: str = "gspo"
    surrogate: Surrogate = Clip(low=3e-4, high=4e-4, ratio="sequence")
    reduction: Reduction = "sequence"
