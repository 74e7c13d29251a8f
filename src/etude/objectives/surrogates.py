"""The loss of each token, from its log-probs and its rollout's advantage."""

import math
from abc import abstractmethod
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from etude.core.settings import Component

LARGEST_LOG_RATIO = 20.0


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()


class Surrogate(Component):
    @abstractmethod
    def losses(self, current: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, dict[str, Tensor]]:
        """A loss per token, and metrics. The gradient must vanish with the advantage, as such rows get no pass."""


class Clip(Surrogate):
    """PPO's pessimistic bound: max(-A r, -A clip(r, 1 - low, 1 + high)), with r = current / old."""

    name: str = "clip"
    low: float = Field(0.2, ge=0, le=1)
    high: float = Field(0.2, ge=0)
    dual: float | None = Field(None, gt=1)
    """Where A < 0, also cap the loss at -A times this (arXiv:1912.09729)."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` gives every token the geometric mean of its rollout's ratios."""

    def losses(self, current: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, dict[str, Tensor]]:
        log_ratio = current - old
        ratio = bounded_exp(log_ratio.mean().expand_as(current) if self.ratio == "sequence" else log_ratio)
        if advantage >= 0:
            clipped = ratio.clamp(max=1 + self.high)
        else:
            clipped = ratio.clamp(min=1 - self.low, max=self.dual or math.inf)
        return -advantage * clipped, {"clip_fraction": clipped != ratio}


class ClippedWeight(Surrogate):
    """REINFORCE weighted by clip(r, 1 - low, 1 + high). A clipped token keeps its gradient."""

    name: str = "clipped_weight"
    low: float = Field(1.0, ge=0, le=1)
    high: float = Field(4.0, ge=0)

    def losses(self, current: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, dict[str, Tensor]]:
        ratio = bounded_exp(current.detach() - old)
        weight = torch.clamp(ratio, 1 - self.low, 1 + self.high)
        return -advantage * weight * current, {"clip_fraction": weight != ratio}


class Reinforce(Surrogate):
    """-A log p."""

    name: str = "reinforce"

    def losses(self, current: Tensor, old: Tensor, advantage: float) -> tuple[Tensor, dict[str, Tensor]]:
        return -advantage * current, {}
