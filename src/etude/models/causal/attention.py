"""Attention kernels, and the hook by which a transformers model hands its attention to them."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from etude.models.kernels import HIDDEN, LARGEST_MASK, fused, prefers_products, recomputed

IMPLEMENTATION = "etude"

CPU_STRIP = 128
"""Queries whose scores are computed at once: these stay in the cache, and the keys that none sees are left out."""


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
        return torch.where(visible, 0.0, HIDDEN).to(dtype)

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """The queries of the heads that share a key head must be stacked along the query axis."""
        scores = (query * self.scale) @ key.mT
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention for queries that are the last of their keys' sequence."""
        (rows, heads, queries), keys = query.shape[:3], key.shape[2]
        by_products = bool(self.softcap) or prefers_products(query)
        # Only CUDA's kernels know without a mask that fewer queries are the last ones.
        needs_no_mask = queries == keys or query.is_cuda or queries * keys <= LARGEST_MASK
        if needs_no_mask and not by_products and keys <= (self.window or keys):
            return fused(query, key, value, None, self.scale, causal=True)
        size = max(1, LARGEST_MASK // (keys * (rows * heads if by_products else 1)))
        attend = self._by_products if by_products else self._masked
        if queries > size:
            attend = functools.partial(recomputed, attend)
        if by_products and query.is_cpu:
            size = min(size, CPU_STRIP)
        if queries <= size:
            return attend(query, key, value)
        outputs = []
        for start, strip in zip(range(keys - queries, keys, size), query.split(size, dim=2), strict=True):
            seen = slice(max(0, start + 1 - (self.window or keys)), start + size)
            outputs.append(attend(strip, key[:, :, seen], value[:, :, seen]))
        return torch.cat(outputs, dim=2)

    def _masked(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return fused(query, key, value, self._causal_bias(query, key.shape[2]), self.scale)

    def _by_products(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, queries, dim = query.shape
        key_heads, keys = key.shape[1:3]
        scores = self.scores(query.reshape(rows, key_heads, -1, dim), key)
        # Only the last keys are hidden from any query, unless there is a window. A constant needs no gradient.
        masked = keys if self.window else queries
        scores.detach().view(rows, heads, queries, keys)[..., -masked:].add_(self._causal_bias(query, masked))
        return (scores.softmax(-1).to(value.dtype) @ value).view(rows, heads, queries, -1)

    def _causal_bias(self, query: Tensor, keys: int) -> Tensor:
        places = torch.arange(keys, device=query.device, dtype=torch.int32)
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
