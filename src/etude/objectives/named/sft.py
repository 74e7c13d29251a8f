from typing import ClassVar, Self

from etude.core.advantages import Advantage
from etude.objectives.estimators import BernoulliElbo
from etude.objectives.objective import Objective
from etude.objectives.surrogates import Reinforce, Surrogate


class Sft(Objective):
    """Cross-entropy on the task's worked solutions: REINFORCE with an advantage of 1."""

    supervised: ClassVar[bool] = True

    name: str = "sft"
    advantage: Advantage = Advantage(baseline="none", scale="none")
    surrogate: Surrogate = Reinforce()

    def suited_to(self, denoises: bool) -> Self:
        if denoises and not self.estimator.denoises:
            return type(self).parse({**dict(self), "estimator": BernoulliElbo()})
        return super().suited_to(denoises)
