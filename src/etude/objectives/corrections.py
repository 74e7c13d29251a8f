"""Importance weights for the gap between the sampler's log-probs and the trainer's."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from etude.core.settings import Settings
from etude.objectives.surrogates import bounded_exp


class Correction(Settings):
    """Multiplies each token's loss by w = old / sampler."""

    mode: Literal["truncate", "mask", "sequence_mask"] = "truncate"
    """Outside [low, high]: clamp w (TIS), drop the token (IcePop), or judge by w's geometric mean and drop the row."""
    low: float = Field(0.0, ge=0)
    high: float | None = Field(2.0, gt=0)

    @model_validator(mode="after")
    def _band_holds_one(self) -> Self:
        if self.low > 1 or (self.high is not None and self.high < 1):
            raise ValueError("low and high bound a ratio, so they need low <= 1 <= high.")
        return self

    def weights(self, old: Tensor, sampler: Tensor) -> tuple[Tensor, Tensor]:
        """A weight per token, and which tokens (or whether the row) fell outside the band."""
        log_weights = old - sampler
        weights = torch.where(log_weights.isfinite(), bounded_exp(log_weights), 0.0)
        judged = bounded_exp(log_weights.mean()) if self.mode == "sequence_mask" else weights
        bounded = judged.clamp(self.low, self.high)
        outside = bounded != judged
        return (bounded if self.mode == "truncate" else weights * ~outside), outside
