"""The pre-norm transformer that every family of diffusion models is built from.

States are [tokens, width], and a `Layout` knows the rows. Modules have Llama's names, so that LoRA targets mean the
same for every model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.models import compat
from etude.models.diffusion.attention import Layout
from etude.models.diffusion.families import Architecture, Routing


class Mlp(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner_width, bias=False)
        self.up_proj = nn.Linear(width, inner_width, bias=False)
        self.down_proj = nn.Linear(inner_width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(states)) * self.up_proj(states))
        return output


class Router(compat.UncastBuffers):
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


def _matrix_dtype(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


class Norm(nn.RMSNorm):
    """Casts its output once, where autocast would do so for each projection that reads it."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(_matrix_dtype(x))


class Rotation:
    """RoPE at the positions of one pass. Dimension i is paired with i + rotary_dim / 2."""

    def __init__(self, shape: Architecture, positions: Tensor, dtype: torch.dtype) -> None:
        exponents = torch.arange(0, shape.rotary_dim, 2, device=positions.device) / shape.rotary_dim
        angles = positions[:, None, None] * (1 / shape.rope_theta**exponents)
        cos, sin = angles.cos(), angles.sin()
        dtype = torch.float32 if shape.float32_rope else dtype
        self._cos, self._sin = torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)

    def __call__(self, heads: Tensor) -> Tensor:
        width = self._cos.shape[-1]
        if width < heads.shape[-1]:
            return torch.cat([self(heads[..., :width]), heads[..., width:]], -1)
        return torch.addcmul(heads * self._cos, heads.roll(width // 2, -1), self._sin).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.index, self.head_dim = index, shape.head_dim
        self.q_proj = nn.Linear(shape.width, shape.heads * shape.head_dim, shape.qkv_bias)
        self.k_proj = nn.Linear(shape.width, shape.key_heads * shape.head_dim, shape.qkv_bias)
        self.v_proj = nn.Linear(shape.width, shape.key_heads * shape.head_dim, shape.qkv_bias)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.width, bias=False)
        self.q_norm = Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()

    def forward(self, states: Tensor, rotate: Rotation, layout: Layout, wanted: Tensor | None) -> Tensor:
        by_head = (len(states), -1, self.head_dim)
        query = rotate(self.q_norm(self.q_proj(states).view(by_head)))
        key = rotate(self.k_norm(self.k_proj(states).view(by_head)))
        mixed = layout.attend(self.index, query, key, self.v_proj(states).view(by_head))
        output: Tensor = self.o_proj(mixed if wanted is None else mixed.index_select(0, wanted))
        return output


class Layer(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        routing = shape.routing
        self.input_layernorm = Norm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape, index)
        self.post_attention_layernorm = Norm(shape.width, shape.norm_eps)
        self.mlp: nn.Module
        if routing and index >= routing.dense_layers:
            self.mlp = Mixture(shape.width, routing)
        else:
            self.mlp = Mlp(shape.width, shape.mlp_width)

    def forward(self, states: Tensor, rotate: Rotation, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """With `wanted`, only those tokens go on once they have attended."""
        attended = self.self_attn(self.input_layernorm(states), rotate, layout, wanted)
        states = (states if wanted is None else states.index_select(0, wanted)) + attended
        output: Tensor = states + self.mlp(self.post_attention_layernorm(states))
        return output


class Body(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape, index) for index in range(shape.layers))
        self.norm = Norm(shape.width, shape.norm_eps)

    def forward(self, tokens: Tensor, positions: Tensor, layout: Layout, wanted: Tensor) -> Tensor:
        """The final states of the `wanted` tokens."""
        states = self.embed_tokens(tokens)
        rotate = Rotation(self.shape, positions, _matrix_dtype(states))
        *others, last = self.layers
        for layer in others:
            states = layer(states, rotate, layout)
        output: Tensor = self.norm(last(states, rotate, layout, wanted))
        return output


class Decoder(nn.Module):
    prepare_inputs_for_generation = None  # peft looks it up on whatever it adapts as a language model

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.model = Body(shape)
        self.lm_head = None if shape.tied else nn.Linear(shape.width, shape.vocabulary, bias=False)

    def head(self, states: Tensor) -> Tensor:
        return self.lm_head(states) if self.lm_head else F.linear(states, self.model.embed_tokens.weight)
