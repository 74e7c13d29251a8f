from etude.core.advantages import Advantage
from etude.objectives.objective import Objective, Reduction


class DrGrpo(Objective):
    """GRPO without its divisions by length and by spread, which bias it (arXiv:2503.20783)."""

    name: str = "dr_grpo"
    advantage: Advantage = Advantage(scale="none")
    reduction: Reduction = "constant"
