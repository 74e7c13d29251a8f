"""AdamW on float32 weights, with its schedule and its saved state."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from etude.core.settings import Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Settings):
    lr: float = Field(1e-4, gt=0)
    """The peak learning rate. The default is 1e-4 for LoRA and 1e-6 for full fine-tuning."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: float = Field(1e-8, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: float | None = Field(1.0, gt=0)
    warmup_steps: int = Field(0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up. The last two fall towards 0 at the run's last step."""

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of `step`, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.lr * decay[self.schedule]


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], settings: OptimizerSettings) -> None:
        self._weights = weights
        self._max_norm = settings.max_grad_norm or math.inf
        self._adam = torch.optim.AdamW(
            weights.values(), betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, rate: float, denominator: float) -> float:
        """Divides the gradients, clips and applies them, and returns their norm.

        A gradient that is zero or not finite moves neither the weights nor the moments.
        """
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients).item() / denominator if denominator else 0.0
        if 0 < norm < math.inf:
            torch._foreach_mul_(gradients, min(1.0, self._max_norm / norm) / denominator)
            self._adam.param_groups[0]["lr"] = rate
            self._adam.step()
        self._adam.zero_grad()
        return norm

    def tensors(self) -> dict[str, Tensor]:
        """The moments and step counts, keyed `weight's name/kind`."""
        return {
            f"{name}/{kind}": value
            for name, weight in self._weights.items()
            for kind, value in self._adam.state.get(weight, {}).items()
        }

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for key, value in tensors.items():
            name, _, kind = key.rpartition("/")
            weight = self._weights[name]
            self._adam.state[weight][kind] = value.to(weight.device, copy=True)
