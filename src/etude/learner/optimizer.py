"""What the learner keeps beside the weights: AdamW's state, and the reference weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

import torch
import torch.distributed as dist
from pydantic import Field
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from etude.core.distributed import SINGLE_PROCESS, ProcessGroup
from etude.core.settings import Settings
from etude.models import compat
from etude.models.policy import Policy
from etude.models.sharding import Sharding, count_slices, own_slice, placed_like

Beta = Annotated[float, Field(ge=0, lt=1)]
_MOMENTS = ("exp_avg", "exp_avg_sq")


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
    offload: bool | None = None
    """Keep AdamW's moments in the host's memory between updates. By default, only if nothing else fits."""

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of `step`, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.lr * decay[self.schedule]


class Optimizer:
    """AdamW on float32 weights. It treats each element alone, so it steps this process's shards as plain tensors."""

    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        settings: OptimizerSettings,
        ranks: ProcessGroup = SINGLE_PROCESS,
        sharding: Sharding | None = None,
    ) -> None:
        self._weights = weights
        self._slices = {name: own_slice(weight) for name, weight in weights.items()}
        self._ranks, self._sharding = ranks, sharding
        self._max_norm = settings.max_grad_norm or math.inf
        self._offloads = settings.offload
        self._adam = torch.optim.AdamW(
            self._slices.values(),
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def step(self, rate: float, denominator: float) -> float:
        """Sums the processes' gradients, divides, clips and applies them, and returns their norm.

        A gradient that is zero or not finite moves neither the weights nor the moments.
        """
        gradients = self._summed(_take_gradients(self._weights.values()))
        norm = self._norm(gradients) / denominator if denominator else 0.0
        if 0 < norm < math.inf:
            compat.multiply_in_place(list(gradients.values()), min(1.0, self._max_norm / norm) / denominator)
            self._adam.param_groups[0]["lr"] = rate
            if not self._adam.state:
                self.allocate()
            for name, weight in self._weights.items():
                self._slices[name].grad = gradients[weight]
                if self._offloads:
                    self._step_offloaded(self._slices[name])
            self._adam.step()
            self._adam.zero_grad()
        return norm

    def _step_offloaded(self, own: Tensor) -> None:
        """Steps the one weight that has a gradient, with its moments on the device for just that long."""
        state = self._adam.state[own]
        self._adam.state[own] = moved = {kind: value.to(own.device) for kind, value in state.items()}
        self._adam.step()
        for kind in _MOMENTS:
            state[kind].copy_(moved[kind])
        self._adam.state[own], own.grad = state, None

    def _summed(self, gradients: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Over the processes. FSDP2 has summed those of sliced weights already."""
        if self._sharding:
            for weight, gradient in gradients.items():
                self._sharding.equalise(weight, gradient)
        copied = {weight: gradient for weight, gradient in gradients.items() if not isinstance(weight, DTensor)}
        if copied and self._ranks.size > 1:
            flat = torch.cat([gradient.flatten() for gradient in copied.values()])
            dist.all_reduce(flat)
            parts = flat.split([gradient.numel() for gradient in copied.values()])
            return gradients | {weight: part.view_as(weight) for weight, part in zip(copied, parts, strict=True)}
        return gradients

    def _norm(self, gradients: Mapping[Tensor, Tensor]) -> float:
        """Of the whole gradient, in which a slice counts once however many processes hold it."""
        by_copies = defaultdict[int, list[Tensor]](list)
        for weight, gradient in gradients.items():
            by_copies[self._ranks.size // count_slices(weight)].append(gradient)
        own = [nn.utils.get_total_norm(each).item() / math.sqrt(copies) for copies, each in by_copies.items()]
        return math.hypot(*self._ranks.gather(math.hypot(*own)))

    def tensors(self) -> dict[str, Tensor]:
        """The moments and step counts, keyed `weight's name/kind`."""
        return {
            f"{name}/{kind}": value if kind == "step" else placed_like(weight, value)
            for name, weight in self._weights.items()
            for kind, value in self._adam.state.get(self._slices[name], {}).items()
        }

    def pending_bytes(self) -> int:
        """What the moments will take on the device, if no step or checkpoint has made them yet."""
        if self._offloads or self._adam.state:
            return 0
        return len(_MOMENTS) * sum(own.nbytes for own in self._slices.values())

    def allocate(self) -> None:
        """Makes the state of an optimiser that has taken no step, into which a saved one can be loaded."""
        for own in self._slices.values():
            moments = {kind: torch.zeros_like(own, device="cpu" if self._offloads else None) for kind in _MOMENTS}
            self._adam.state[own] = {"step": own.new_zeros(()), **moments}


def _take_gradients(weights: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """A weight that no token reached gets zeros, so that the step does not depend on how the work was divided."""
    gradients = {}
    for weight in weights:
        gradients[weight] = torch.zeros_like(own_slice(weight)) if weight.grad is None else own_slice(weight.grad)
        weight.grad = None
    return gradients


class Reference:
    """The weights that a KL term or a teacher reads: those of step 0. A checkpoint holds them only once they move."""

    def __init__(self, policy: Policy, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self._trained = policy.trained
        self._has_moved = False

    def move(self, share: float) -> None:
        """Moves the weights this share of the way to the policy's."""
        if share:
            for weight, trained in zip(self.weights, self._trained.values(), strict=True):
                weight.lerp_(own_slice(trained), share)
            self._has_moved = True

    def tensors(self) -> dict[str, Tensor]:
        pairs = zip(self._trained.items(), self.weights, strict=True) if self._has_moved else ()
        return {name: placed_like(trained, weight) for (name, trained), weight in pairs}

    def allocate(self) -> None:
        """Makes `tensors` return the weights, so that saved ones can be loaded into them."""
        self._has_moved = True
