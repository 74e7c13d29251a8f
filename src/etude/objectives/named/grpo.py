from etude.objectives.objective import Objective, Reduction


class Grpo(Objective):
    """DeepSeekMath (arXiv:2402.03300). The paper's KL term is off; `kl.beta = 0.04` restores it."""

    name: str = "grpo"
    reduction: Reduction = "sequence"
