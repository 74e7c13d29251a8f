from etude.objectives.estimators import Estimator, StepMerge
from etude.objectives.named.d1 import D1


class D2(D1):
    """d1's loss, with each token scored near the state that revealed it (arXiv:2509.21474)."""

    name: str = "d2"
    estimator: Estimator = StepMerge()
