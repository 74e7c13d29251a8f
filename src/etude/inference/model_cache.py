"""The model's own cache, for architectures whose state is more than keys and values, as with linear attention."""

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from etude.core.errors import EtudeError
from etude.core.records import Tokens
from etude.core.replay import Experts
from etude.models import compat
from etude.models.causal.network import BodyOutput, CausalNetwork
from etude.models.network import agree

_Rows = tuple[Any, Tensor]
"""A transformers cache and its attention mask."""


class ModelCache:
    """A `Cache` over transformers' own, with rows padded on the left as its `generate` pads them.

    Rows can leave at any time, but join only when the batch is empty.
    """

    def __init__(self, network: CausalNetwork) -> None:
        self._network = network
        self._device = network.module.device
        self._takes_positions = "position_ids" in inspect.signature(network.module.forward).parameters
        self._layer_types = set(getattr(network.config, "layer_types", None) or ())
        self._cache: Any = None
        self._mask = torch.empty(0, 0)
        self._marked: tuple[int, list[Tensor]] = (0, [])
        """The mask's width and the recurrent states, as `mark` found them."""

    @property
    def admits(self) -> bool:
        return self._cache is None

    @property
    def _is_separable(self) -> bool:
        """Whether one row can be copied out. That is known of two kinds of layer; other models prefill again."""
        return {type(layer) for layer in self._cache.layers} == {DynamicLayer, LinearAttentionLayer}

    def add(self, prompts: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, distinct))
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in distinct], device=self._device)
        paddings = torch.tensor([width - len(prompt) for prompt in distinct], device=self._device)
        self._mask = (torch.arange(width, device=self._device) >= paddings[:, None]).long()
        output = self._run(tokens)
        experts = [output.experts_at(row, slice(-len(prompt), None)) for prompt, row in distinct.items()]
        rows = [distinct[prompt] for prompt in prompts]
        self.keep(rows)
        return output.states[rows, -1], [experts[row] for row in rows]

    def mark(self) -> None:
        if self._is_separable:
            self._marked = self._mask.shape[1], [part.clone() for part in _tensors(self._cache)[1]]

    def save(self, row: int, length: int) -> tuple[_Rows | None, int]:
        if not self._is_separable:
            return None, 0
        (keys, states), end = _tensors(self._cache), self._mask.shape[1]
        start = end - int(self._mask[row].sum())
        if end - start > length:  # the row ran past its end, and a recurrent state cannot forget
            end, states = self._marked
        own = [*(part[row, :, start:end] for part in keys), *(part[row] for part in states)]
        cache = _with_tensors(self._cache, (part[None].clone() for part in own))
        return (cache, self._mask.new_ones(1, end - start)), end - start

    def restore(self, saved: Sequence[_Rows], additions: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        """Each addition runs alone: padding between it and its row's past would enter the recurrent state."""
        batches, states, experts = [] if self._cache is None else [(self._cache, self._mask)], [], []
        for (self._cache, self._mask), addition in zip(saved, additions, strict=True):
            output = self._feed(torch.tensor([addition], device=self._device))
            states.append(output.states[:, -1])
            experts.append(output.experts_at(0, slice(None)))
            batches.append((self._cache, self._mask))
        self._cache, self._mask = _joined(batches)
        return torch.cat(states), experts

    def keep(self, rows: Sequence[int]) -> None:
        if not rows:
            self._cache = None
            return
        index = torch.tensor(rows, device=self._device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]

    def advance(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self._feed(tokens[:, None])
        return output.states[:, -1], output.experts

    def _feed(self, tokens: Tensor) -> BodyOutput:
        self._mask = F.pad(self._mask, (0, tokens.shape[1]), value=1)
        return self._run(tokens)

    def _run(self, tokens: Tensor) -> BodyOutput:
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._network.run_body(
            tokens,
            attention_mask=self._mask_for(tokens.shape[1]),
            cache=self._cache,
            use_cache=True,
            **({"position_ids": positions} if self._takes_positions else {}),
        )
        self._cache = output.cache
        return output

    def _mask_for(self, tokens: int) -> Tensor:
        if self._layer_types == {"linear_attention"}:
            return self._mask[:, -tokens:]
        is_hybrid = self._layer_types == {"linear_attention", "full_attention"}
        if tokens == 1 and is_hybrid and compat.attention_implementation(self._network.config) == "sdpa":
            return self._mask[:, None, None].bool()  # to make it, transformers would first wait to see any padding
        return self._mask


def _tensors(cache: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Keys and values, which grow with each token, and convolution and recurrent states, which do not."""
    keys, states = [], []
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):
            keys += [layer.keys, layer.values]
        else:
            states += [*layer.conv_states.values(), *layer.recurrent_states.values()]
    return [part for part in keys if part is not None], [part for part in states if part is not None]


def _with_tensors(cache: Any, tensors: Iterable[Tensor]) -> Any:
    """A copy of the cache with these in place of its `_tensors`."""
    keys, states = _tensors(cache)
    return copy.deepcopy(cache, dict(zip(map(id, keys + states), tensors, strict=True)))


def _joined(batches: Sequence[_Rows]) -> _Rows:
    width = max(mask.shape[1] for _, mask in batches)
    tensors, masks = [], []
    for cache, mask in batches:
        (keys, states), padding = _tensors(cache), width - mask.shape[1]
        tensors.append([F.pad(part, (0, 0, padding, 0)) for part in keys] + states)
        masks.append(F.pad(mask, (padding, 0)))
    return _with_tensors(batches[0][0], map(torch.cat, zip(*tensors, strict=True))), torch.cat(masks)


@torch.inference_mode()
def check_model_cache(network: CausalNetwork) -> None:
    """Refuses an architecture in which a row changes with padding, another row's leaving, or saving and restoring."""
    refusal = f"etude cannot sample from {type(network.module).__name__}"
    probe = network.probe
    short = [probe[start : start + 2] for start in range(6, 16, 2)]
    batched = ModelCache(network)
    try:
        batched.add([probe[:6], *short])
        batched.keep(range(1, len(short) + 1))
        states, _ = batched.advance(torch.tensor(probe[: len(short)], device=network.module.device))
        unpadded, _ = ModelCache(network).add([(*prompt, token) for prompt, token in zip(short, probe, strict=False)])
        if saved := batched.save(0, len(short[0]) + 1)[0]:
            states = torch.cat([states, ModelCache(network).restore([saved], [probe[1:4]])[0]])
            unpadded = torch.cat([unpadded, ModelCache(network).add([short[0] + probe[:4]])[0]])
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise EtudeError(f"{refusal}: its cache does not work in a batch ({error}).") from error
    if not agree(states, unpadded, network.module.dtype):
        raise EtudeError(f"{refusal}: padding changes its results.")
