"""The pre-norm transformer that every family of diffusion models is built from.

States are [tokens, width], and only the `Attend` that a pass is given knows the rows. Modules have Llama's names,
so that LoRA targets mean the same for every model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.models.diffusion.attention import Attend
from etude.models.diffusion.families import Architecture
from etude.models.diffusion.feed_forward import Mixture, Mlp
from etude.models.elementwise import rms_norm


def _matrix_dtype(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


class Norm(nn.RMSNorm):
    """Casts its output once, where autocast would do so for each projection that reads it."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.to(x.dtype), self.eps or 0.0).to(_matrix_dtype(x))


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
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = nn.Linear(shape.width, shape.heads * shape.head_dim, shape.qkv_bias)
        self.k_proj = nn.Linear(shape.width, shape.key_heads * shape.head_dim, shape.qkv_bias)
        self.v_proj = nn.Linear(shape.width, shape.key_heads * shape.head_dim, shape.qkv_bias)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.width, bias=False)
        self.q_norm = Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()

    def forward(self, states: Tensor, rotate: Rotation, attend: Attend, wanted: Tensor | None) -> Tensor:
        by_head = (len(states), -1, self.head_dim)
        query = rotate(self.q_norm(self.q_proj(states).view(by_head)))
        key = rotate(self.k_norm(self.k_proj(states).view(by_head)))
        mixed = attend(query, key, self.v_proj(states).view(by_head))
        output: Tensor = self.o_proj(mixed if wanted is None else mixed.index_select(0, wanted))
        return output


class Layer(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        routing = shape.routing
        self.input_layernorm = Norm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.width, shape.norm_eps)
        self.mlp: nn.Module
        if routing and index >= routing.dense_layers:
            self.mlp = Mixture(shape.width, routing)
        else:
            self.mlp = Mlp(shape.width, shape.mlp_width)

    def forward(self, states: Tensor, rotate: Rotation, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        """With `wanted`, only those tokens go on once they have attended."""
        attended = self.self_attn(self.input_layernorm(states), rotate, attend, wanted)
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

    def forward(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: Attend, attend_last: Attend) -> Tensor:
        """The final states of the `wanted` tokens."""
        states = self.embed_tokens(tokens)
        rotate = Rotation(self.shape, positions, _matrix_dtype(states))
        *others, last = self.layers
        for layer in others:
            states = layer(states, rotate, attend)
        output: Tensor = self.norm(last(states, rotate, attend_last, wanted))
        return output


class Decoder(nn.Module):
    prepare_inputs_for_generation = None  # peft looks it up on whatever it adapts as a language model

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.model = Body(shape)
        self.lm_head = None if shape.tied else nn.Linear(shape.width, shape.vocabulary, bias=False)

    def head(self, states: Tensor) -> Tensor:
        return self.lm_head(states) if self.lm_head else F.linear(states, self.model.embed_tokens.weight)
