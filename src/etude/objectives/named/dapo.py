from etude.objectives.objective import Objective
from etude.objectives.regularisers import LengthPenalty
from etude.objectives.surrogates import Clip, Surrogate


class Dapo(Objective):
    """A higher upper clip, a mean over tokens, and a soft penalty near the length limit (arXiv:2503.14476)."""

    name: str = "dapo"
    surrogate: Surrogate = Clip(high=0.28)
    length_penalty: LengthPenalty | None = LengthPenalty(free=0.8)
