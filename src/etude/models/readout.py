"""Log-probabilities from hidden states, without ever holding the logits of every position."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from etude.core.views import View
from etude.models.network import Network

CPU_CHUNK = 2**23
ACCELERATOR_CHUNK = 2**27
"""Logits held at once. The CPU is fastest on what stays near its cache, an accelerator on a few large products."""


@dataclass(frozen=True, slots=True)
class Scores:
    """What was read from one view: a float32 for each of its positions."""

    logprobs: Tensor
    entropy: Tensor | None = None

    def detach(self) -> "Scores":
        return Scores(self.logprobs.detach())


def read_out(network: Network, states: Tensor, views: Sequence[View], chunk_logits: int | None = None) -> list[Scores]:
    """Scores `views` from their `network.read` states. The backward pass recomputes the logits, chunk by chunk."""
    device = states.device
    targets = torch.tensor([target for view in views for target in view.targets], device=device)
    temperatures = torch.tensor([view.temperature for view in views for _ in view.targets], device=device)
    with_entropy = any(view.entropy for view in views)

    def score(states: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        logprobs = (network.logits(states).float() / temperatures[:, None]).log_softmax(-1)
        chosen = logprobs.gather(-1, targets[:, None])
        if not with_entropy:
            return chosen
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1, keepdim=True)
        return torch.cat([chosen, entropy], dim=-1)

    chunk_logits = chunk_logits or (CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK)
    rows = max(1, chunk_logits // network.vocabulary)
    chunks = zip(states.split(rows), targets.split(rows), temperatures.split(rows), strict=True)
    read = torch.cat([checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
    return [Scores(*columns.unbind(-1)) for columns in read.split([len(view.targets) for view in views])]
