from etude.objectives.objective import Objective
from etude.objectives.surrogates import ClippedWeight, Surrogate


class Cispo(Objective):
    """Clips the importance weight, not the update (arXiv:2506.13585), at ScaleRL's cap of 5 (arXiv:2510.13786)."""

    name: str = "cispo"
    surrogate: Surrogate = ClippedWeight()
