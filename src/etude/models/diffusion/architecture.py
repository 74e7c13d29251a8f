"""Everything in which the families' computations differ."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Routing:
    """LLaDA2's mixture of experts."""

    dense_layers: int
    """How many of the first layers have a plain MLP instead."""
    experts: int
    width: int
    shared_width: int
    chosen: int
    groups: int
    chosen_groups: int
    scale: float


@dataclass(frozen=True, slots=True)
class Architecture:
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    rope_theta: float
    rotary_dim: int
    """RoPE covers this many of a head's first dimensions."""
    attention: Literal["bidirectional", "blocks", "answer_blocks"]
    """`blocks` are counted from the prompt's first token. `answer_blocks` follow a causal prompt."""
    block_size: int
    """Used unless a row asks for another."""
    shift: int = 0
    """Position i is predicted from the state at i - shift."""
    float32_rope: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    routing: Routing | None = None
