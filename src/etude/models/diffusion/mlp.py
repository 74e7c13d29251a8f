"""The feed-forward half of a layer: one MLP, or a mixture of them."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.models.diffusion.architecture import Routing


class Mlp(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner_width, bias=False)
        self.up_proj = nn.Linear(width, inner_width, bias=False)
        self.down_proj = nn.Linear(inner_width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))
        return output


class Router(nn.Module):
    """Chooses each token's experts among the best groups, in float32. The bias sways the choice, not the weights."""

    expert_bias: Tensor

    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__()
        self.routing = routing
        self.weight = nn.Parameter(torch.empty(routing.experts, width))
        self.register_buffer("expert_bias", torch.zeros(routing.experts))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The experts and their weights, both [tokens, chosen]."""
        routing = self.routing
        with torch.autocast(states.device.type, enabled=False):
            scores = F.linear(states.float(), self.weight.float()).sigmoid()
        grouped = (scores.detach() + self.expert_bias).unflatten(-1, (routing.groups, -1))
        ratings = grouped.topk(2).values.sum(-1)
        losers = ratings.topk(routing.groups - routing.chosen_groups, largest=False).indices
        eligible = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf)
        experts = eligible.flatten(1).topk(routing.chosen).indices
        weights = scores.gather(-1, experts)
        if routing.chosen > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return experts, weights * routing.scale

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bias = self.expert_bias  # follows the module to a device, but to no lower precision
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.expert_bias = bias.to(self.expert_bias.device)
        return self


class Mixture(nn.Module):
    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__()
        self.gate = Router(width, routing)
        self.experts = nn.ModuleList(Mlp(width, routing.width) for _ in range(routing.experts))
        self.shared_experts = Mlp(width, routing.shared_width) if routing.shared_width else None

    def forward(self, states: Tensor) -> Tensor:
        experts, weights = self.gate(states)
        order = experts.flatten().argsort(stable=True)
        loads = experts.flatten().bincount(minlength=len(self.experts)).tolist()
        shares = states.index_select(0, order // experts.shape[1]).split(loads)
        outputs = torch.cat([expert(share) for expert, share in zip(self.experts, shares, strict=True) if len(share)])
        by_token = outputs.index_select(0, order.argsort()).unflatten(0, experts.shape)
        mixed: Tensor = (by_token * weights[..., None]).sum(1).to(outputs.dtype)
        return mixed if self.shared_experts is None else mixed + self.shared_experts(states)
