from etude.objectives.estimators import Estimator, RecordedSteps
from etude.objectives.objective import Objective, Reduction
from etude.objectives.regularisers import Kl


class Mdpo(Objective):
    """Rewards the prediction of every denoising pass, and trains on the passes that matter most (arXiv:2508.13148)."""

    name: str = "mdpo"
    estimator: Estimator = RecordedSteps()
    reduction: Reduction = "sum"
    kl: Kl | None = Kl(beta=0.02, form="k2")
