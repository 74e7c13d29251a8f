"""Attention kernels, and the hook by which a transformers model hands its attention to them."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from etude.models.kernels import HIDDEN, LARGEST_MASK, fused, is_compute_bound, recomputed

IMPLEMENTATION = "etude"

CPU_STRIP = 384
"""Queries of one key head that attend at once. The keys that none of them sees are left out."""

Masks = dict[Hashable, Tensor]
"""The masks that a pass has built, which all its layers share."""


class UnsupportedAttentionError(Exception):
    """The architecture's attention has a feature that these kernels lack."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """One layer's attention rule. Queries are [rows, heads, queries, dim]; keys [rows, key heads, keys, dim]."""

    scale: float
    window: int | None
    softcap: float | None

    def causal(self, query: Tensor, key: Tensor, value: Tensor, masks: Masks | None = None) -> Tensor:
        """Attention for queries that are the last of their keys' sequence, with scores and softmax in float32."""
        masks = {} if masks is None else masks
        # An accelerator's fused kernels take float32 scores from bfloat16 inputs. Plain products round them, and a
        # CPU's kernel is slow on such inputs.
        if self.softcap or is_compute_bound(query.device):
            with torch.autocast(query.device.type, enabled=False):
                return self._causal(query.float(), key.float(), value.float(), masks).to(value.dtype)
        return self._causal(query, key, value, masks)

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, masks: Masks) -> Tensor:
        (rows, heads, queries), (key_heads, keys) = query.shape[:3], key.shape[1:3]
        # Only CUDA's kernels know without a mask that fewer queries are the last ones.
        if (queries == keys or query.is_cuda) and not self.softcap and keys <= (self.window or keys):
            return fused(query, key, value, None, self.scale, causal=True)
        group = heads // key_heads
        size = max(1, LARGEST_MASK // (keys * (rows * heads if self.softcap else group)))
        attend: Callable[..., Tensor] = functools.partial(self._strip, masks=masks)
        if queries > size:
            attend = functools.partial(recomputed, self._strip)
        if is_compute_bound(query.device):
            size = min(size, max(1, CPU_STRIP // group))
        outputs = []
        for start, strip in zip(range(keys - queries, keys, size), query.split(size, dim=2), strict=True):
            seen = slice(max(0, start + 1 - (self.window or keys)), start + size)
            outputs.append(attend(strip, key[:, :, seen], value[:, :, seen]).transpose(1, 2))
        return torch.cat(outputs, dim=1).transpose(1, 2)  # laid out token by token, as the next product reads it

    def _strip(self, query: Tensor, key: Tensor, value: Tensor, masks: Masks | None = None) -> Tensor:
        """The heads that share a key head are stacked along the query axis, so the keys need no copy for each."""
        (rows, heads, queries, dim), (key_heads, keys) = query.shape, key.shape[1:3]
        masks, group = {} if masks is None else masks, heads // key_heads
        if (kind := (self.window, queries, keys, group, query.dtype)) not in masks:
            places = torch.arange(keys, device=query.device, dtype=torch.int32)
            distance = places[-queries:, None] - places
            visible = (distance >= 0) & (distance < (self.window or keys))
            masks[kind] = torch.where(visible, 0.0, HIDDEN).to(query.dtype).repeat(group, 1)
        stacked = query.reshape(rows, key_heads, -1, dim)
        if self.softcap:
            capped = torch.tanh((stacked * (self.scale / self.softcap)) @ key.mT)
            output = masks[kind].add(capped, alpha=self.softcap).softmax(-1) @ value
        else:
            output = fused(stacked, key, value, masks[kind], self.scale)
        return output.reshape(rows, heads, queries, -1)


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
