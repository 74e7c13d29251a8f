from etude.objectives.estimators import Estimator, StepMerge
from etude.objectives.objective import Objective


class JustGrpo(Objective):
    """Samples left to right, which makes the likelihood exact and the method plain GRPO (arXiv:2601.15165)."""

    name: str = "just_grpo"
    estimator: Estimator = StepMerge(segments=None, prompt_masking=0, left_to_right=True, padding=True, tempered=True)
    mask_flat: bool = True
