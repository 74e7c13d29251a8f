"""GRPO, its variants, SFT and distillation. Each is a set of parts."""

from typing import ClassVar, Self

from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.estimators import BernoulliElbo, StepMerge
from etude.objectives.objective import Objective, Reduction
from etude.objectives.regularisers import Correction, LengthPenalty
from etude.objectives.surrogates import Clip, ClippedWeight, Reinforce, Surrogate, Unrewarded


class Grpo(Objective):
    """DeepSeekMath (arXiv:2402.03300). The paper's KL term is off; `kl.beta = 0.04` restores it."""

    name: str = "grpo"
    reduction: Reduction = "sequence"


class DrGrpo(Objective):
    """GRPO without its divisions by length and by spread, which bias it (arXiv:2503.20783)."""

    name: str = "dr_grpo"
    advantage: Advantage = Advantage(scale="none")
    reduction: Reduction = "constant"


class Dapo(Objective):
    """A higher upper clip, a mean over tokens, and a soft penalty near the length limit (arXiv:2503.14476)."""

    name: str = "dapo"
    surrogate: Surrogate = Clip(high=0.28)
    length_penalty: LengthPenalty | None = LengthPenalty(free=0.8)


class Gspo(Objective):
    """One ratio per rollout, tightly clipped (arXiv:2507.18071)."""

    name: str = "gspo"
    surrogate: Surrogate = Clip(low=3e-4, high=4e-4, ratio="sequence")
    reduction: Reduction = "sequence"


class Cispo(Objective):
    """Clips the importance weight, not the update (arXiv:2506.13585), at ScaleRL's cap of 5 (arXiv:2510.13786)."""

    name: str = "cispo"
    surrogate: Surrogate = ClippedWeight()


class Rloo(Objective):
    """REINFORCE on the whole completion, against the mean of the other rollouts (arXiv:2402.14740)."""

    name: str = "rloo"
    advantage: Advantage = Advantage(baseline="leave_one_out", scale="none")
    surrogate: Surrogate = Reinforce()
    reduction: Reduction = "sum"


class Mlperf(Objective):
    """The loss of MLPerf Training's GRPO benchmark. Its band suits episodes of thousands of tokens."""

    name: str = "mlperf"
    advantage: Advantage = Advantage(baseline="leave_one_out", epsilon=1e-6)
    surrogate: Surrogate = Clip(high=0.28)
    correction: Correction | None = Correction(mode="sequence_mask", low=0.999, high=1.002)
    mask_truncated: bool = True
    max_mismatch: float | None = Field(2.0, gt=1)
    on_policy: bool = True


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


class Distil(Objective):
    """On-policy distillation: the reverse KL from `teacher`, on the student's own samples (arXiv:2306.13649)."""

    name: str = "distil"
    advantage: Advantage = Advantage(baseline="none", scale="none")
    surrogate: Surrogate = Unrewarded()

    def suited_to(self, denoises: bool) -> Self:
        if denoises and not self.estimator.denoises:  # each token on the canvas that it was drawn from
            estimator = StepMerge(segments=None, prompt_masking=0, tempered=True)
            return type(self).parse({**dict(self), "estimator": estimator})
        return super().suited_to(denoises)
