from etude.objectives.named.stable_drl import StableDrl
from etude.objectives.surrogates import Sandwich, Surrogate


class Spg(StableDrl):
    """Raises a lower bound on good rollouts, and lowers an upper bound on bad ones (arXiv:2510.09541)."""

    name: str = "spg"
    surrogate: Surrogate = Sandwich(weights="length")
