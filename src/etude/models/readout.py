"""Log-probabilities from hidden states, without ever holding the logits of every position."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from etude.core.views import View
from etude.models.network import Network

CPU_CHUNK = 3 * 2**21
ACCELERATOR_CHUNK = 2**27
"""Logits held at once. The CPU is fastest on what stays near its cache, an accelerator on a few large products."""


@dataclass(frozen=True, slots=True)
class Scores:
    """What was read from one view: a float32 for each of its positions."""

    logprobs: Tensor
    entropy: Tensor | None = None

    def detach(self) -> "Scores":
        return Scores(self.logprobs.detach())


def read_out(
    network: Network, states: Tensor, views: Sequence[View], frozen_head: bool = False, chunk_logits: int | None = None
) -> list[Scores]:
    """Scores `views` from their `network.read` states. No logits are kept for the backward pass."""
    device = states.device
    targets = torch.tensor([[target] for view in views for target in view.targets], device=device)
    temperatures = torch.tensor([[view.temperature] for view in views for _ in view.targets], device=device)
    is_tempered = any(view.temperature != 1 for view in views)
    with_entropy = any(view.entropy for view in views)

    def logits_of(states: Tensor, temperatures: Tensor) -> Tensor:
        logits = network.logits(states)
        return logits.float() / temperatures if is_tempered else logits

    def plain(states: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        logprobs = logits_of(states, temperatures).log_softmax(-1, dtype=torch.float32)
        chosen = logprobs.gather(-1, targets)
        if not with_entropy:
            return chosen
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1, keepdim=True)
        return torch.cat([chosen, entropy], dim=-1)

    def linearised(states: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        """A log-prob that depends on nothing trained but its own state needs only its slope there, taken now."""
        point = states.detach().requires_grad_()
        logits = logits_of(point, temperatures)
        logprobs = logits.detach().log_softmax(-1, dtype=torch.float32)
        chosen = logprobs.gather(-1, targets)
        surplus = logprobs.exp_().scatter_(-1, targets, chosen.expm1())  # softmax - one-hot
        [descent] = torch.autograd.grad(logits, point, surplus.to(logits.dtype))
        return chosen - ((states - states.detach()).float() * descent).sum(-1, keepdim=True)

    recomputed = functools.partial(checkpoint, plain, use_reentrant=False, preserve_rng_state=False)
    score = linearised if frozen_head and states.requires_grad and not with_entropy else recomputed
    chunk_logits = chunk_logits or (CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK)
    rows = max(1, chunk_logits // network.vocabulary)
    read = torch.cat(list(map(score, states.split(rows), targets.split(rows), temperatures.split(rows))))
    return [Scores(*columns.unbind(-1)) for columns in read.split([len(view.targets) for view in views])]
