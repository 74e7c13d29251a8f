from typing import ClassVar

from etude.core.advantages import Advantage
from etude.objectives.objective import Objective
from etude.objectives.surrogates import Reinforce, Surrogate


class Sft(Objective):
    """Cross-entropy on the task's worked solutions: REINFORCE with an advantage of 1."""

    supervised: ClassVar[bool] = True

    name: str = "sft"
    advantage: Advantage = Advantage(baseline="none", scale="none")
    surrogate: Surrogate = Reinforce()
