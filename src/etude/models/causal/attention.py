"""Attention kernels, and the hook by which a transformers model hands its attention to them."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

IMPLEMENTATION = "etude"

EXPLICIT_SCORES = 2**23
"""On a CPU in bfloat16, explicit products beat the fused kernel threefold; but they keep their scores in memory."""

_HIDDEN = -1e30  # finite, so that a query that sees nothing gives no NaN


class UnsupportedAttentionError(Exception):
    """The architecture's attention has a feature that these kernels lack."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """One layer's attention rule. Queries are [rows, heads, queries, dim]; keys [rows, key heads, keys, dim]."""

    scale: float
    window: int | None
    softcap: float | None

    def bias(self, distance: Tensor, dtype: torch.dtype, present: Tensor | None = None) -> Tensor:
        """What to add to the score of a key that lies `distance` tokens before its query."""
        visible = distance >= 0
        if self.window:
            visible &= distance < self.window
        if present is not None:
            visible &= present
        return torch.where(visible, 0.0, _HIDDEN).to(dtype)

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """The queries of the heads that share a key head must be stacked along the query axis."""
        scores = (query * self.scale) @ key.mT
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention for queries that are the last of their keys' sequence."""
        rows, heads, queries, dim = query.shape
        key_heads, keys = key.shape[1:3]
        is_small = rows * heads * queries * keys <= EXPLICIT_SCORES
        if self.softcap or (is_small and query.is_cpu and query.dtype is torch.bfloat16):
            scores = self.scores(query.reshape(rows, key_heads, -1, dim), key)
            scores += self._causal_bias(query, keys).repeat(heads // key_heads, 1)
            return (scores.softmax(-1).to(value.dtype) @ value).view(rows, heads, queries, -1)
        bias = self._causal_bias(query, keys) if self.window and keys > self.window else None
        if bias is None and queries == keys:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scale, enable_gqa=True)
        # Not every fused kernel takes a bias together with grouped heads.
        key, value = (part.repeat_interleave(heads // key_heads, dim=1) for part in (key, value))
        bias = causal_lower_right(queries, keys) if bias is None else bias
        return F.scaled_dot_product_attention(query, key, value, bias, scale=self.scale)

    def _causal_bias(self, query: Tensor, keys: int) -> Tensor:
        places = torch.arange(keys, device=query.device)
        return self.bias(places[-query.shape[2] :, None] - places, query.dtype)


class Layout(Protocol):
    """Knows which tokens of a forward pass see which. It reaches the layers as the `layout` argument."""

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[batch, heads, tokens, dim] -> [batch, tokens, heads, dim]"""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # Any other tensor changes the scores: learnt sinks, position biases, sparse indices.
    unknown = [name for name, other in others.items() if isinstance(other, Tensor) and name != "position_ids"]
    if layout is None or attention_mask is not None or unknown:
        raise UnsupportedAttentionError(type(module).__name__)
    kernel = Kernel(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    return layout.attend(kernel, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(IMPLEMENTATION, _attend)
