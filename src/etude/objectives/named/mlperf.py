from pydantic import Field

from etude.core.advantages import Advantage
from etude.objectives.corrections import Correction
from etude.objectives.objective import Objective
from etude.objectives.surrogates import Clip, Surrogate


class Mlperf(Objective):
    """The loss of MLPerf Training's GRPO benchmark. Its band suits episodes of thousands of tokens."""

    name: str = "mlperf"
    advantage: Advantage = Advantage(baseline="leave_one_out", epsilon=1e-6)
    surrogate: Surrogate = Clip(high=0.28)
    correction: Correction | None = Correction(mode="sequence_mask", low=0.999, high=1.002)
    mask_truncated: bool = True
    max_mismatch: float | None = Field(2.0, gt=1)
    on_policy: bool = True
