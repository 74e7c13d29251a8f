"""A sampler's linear layers as few, large products: one for all that read the same input, their adapters included."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from etude.models import compat
from etude.models.hardware import LARGEST_PACKED_MODEL

SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
SMALLEST_PACKED_WEIGHT = 2**17
"""Elements. Below it, calling oneDNN costs more than it saves."""
ALIGNMENT = 8


class FusedLinear:
    """Computes its layers' outputs when the first is called, and hands the others theirs if they get the same input.

    The adapters' A matrices are more rows of the weight, and their B matrices are the blocks of a second product.
    Merging them would round small updates away in bfloat16. In float32 it is exact, so a packed copy is merged.
    Without packing nothing is held twice, since the layers' own weights become views of the fused one.
    """

    def __init__(self, layers: Sequence[Any], may_pack: bool) -> None:
        self._bases: list[nn.Linear] = [getattr(layer, "base_layer", layer) for layer in layers]
        self._adapted: dict[int, Any] = {
            index: layer for index, layer in enumerate(layers) if isinstance(layer, lora.Linear)
        }
        self._sizes = [base.out_features for base in self._bases]
        self.is_packed = may_pack and sum(base.weight.numel() for base in self._bases) >= SMALLEST_PACKED_WEIGHT
        self._scaling = next((layer.scaling["default"] for layer in self._adapted.values()), 1.0)
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        self._up: Tensor | None = None
        self._input: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()
        self.is_useful = self.is_packed or len(layers) > 1 or bool(self._adapted)
        for index, layer in enumerate(layers if self.is_useful else ()):
            layer.forward = _Part(self, index)

    @torch.no_grad()
    def load(self) -> None:
        """Reads the layers' weights as they are now."""
        weights: list[Tensor] = [base.weight for base in self._bases]
        outputs = sum(self._sizes)
        down, self._up = self._adapters()
        if self.is_packed:
            is_merged = self._up is not None and down.dtype is torch.float32
            weight = torch.cat(weights if is_merged else [*weights, down])
            if is_merged and self._up is not None:
                weight.addmm_(self._up.T, down, alpha=self._scaling)
                down, self._up = down[:0], None
            self._weight = compat.pack_weight(weight)
        elif self._weight is not None:  # the layers' weights are views of it
            self._weight[outputs:] = down
        else:
            self._weight = torch.cat([*weights, down])
            for own, view in zip(weights, self._weight[:outputs].split(self._sizes), strict=True):
                own.data = view
        if any(base.bias is not None for base in self._bases):
            biases = [down.new_zeros(base.out_features) if base.bias is None else base.bias for base in self._bases]
            self._bias = F.pad(torch.cat([*biases]), (0, len(down)))

    def release(self) -> None:
        """Frees a packed copy, or a fused weight that its layers have let go of, until `load`."""
        if self.is_packed or not self._bases[0].weight.numel():
            self._weight = None

    def output(self, index: int, states: Tensor) -> Tensor:
        outputs = self._outputs if states is self._input else self._multiply(states)
        self._input, self._outputs = (None, ()) if index == len(outputs) - 1 else (states, outputs)
        return outputs[index]

    def _multiply(self, states: Tensor) -> Sequence[Tensor]:
        assert self._weight is not None
        product = (compat.packed_linear if self.is_packed else F.linear)(states, self._weight, self._bias)
        if self._up is not None:
            plain, low = product.view(-1, product.shape[-1]).split([self._up.shape[1], len(self._up)], dim=1)
            product = torch.addmm(plain, low, self._up, alpha=self._scaling).view(*states.shape[:-1], plain.shape[1])
        return product.split(self._sizes, dim=-1) if len(self._sizes) > 1 else (product,)

    def _adapters(self) -> tuple[Tensor, Tensor | None]:
        """[ranks, inputs] and [ranks, outputs], with ranks padded so that the product's rows stay aligned."""
        like = self._bases[0].weight
        if not self._adapted:
            return like[:0], None
        downs, ups = [], [like.new_zeros(0, size) for size in self._sizes]
        for index, layer in self._adapted.items():
            downs.append(layer.lora_A["default"].weight.to(like.dtype))
            ups[index] = layer.lora_B["default"].weight.T.to(like.dtype)
        down, up = torch.cat(downs), torch.block_diag(*ups)
        padding = (0, 0, 0, -len(down) % ALIGNMENT)
        return F.pad(down, padding), F.pad(up, padding)


class _Part:
    """Takes the place of one layer's `forward`."""

    def __init__(self, fused: FusedLinear, index: int) -> None:
        self._fused, self._index = fused, index

    def __call__(self, states: Tensor) -> Tensor:
        return self._fused.output(self._index, states)


def fuse_linears(module: nn.Module) -> list[FusedLinear]:
    """Changes a module that will never train. Its weights keep their names. `load` each before use."""
    groups = list(_groups(module))
    weights = [layer.weight for group in groups for layer in group]
    is_small = sum(weight.nbytes for weight in weights) <= LARGEST_PACKED_MODEL
    fused = (FusedLinear(group, is_small and compat.can_pack(group[0].weight)) for group in groups)
    return [each for each in fused if each.is_useful]


def _groups(parent: nn.Module) -> Iterator[list[Any]]:
    layers: dict[str, Any] = {name: child for name, child in parent.named_children() if _is_plain(child)}
    for name, child in parent.named_children():
        if name not in layers and not isinstance(child, lora.LoraLayer):
            yield from _groups(child)
    for names in SAME_INPUT:
        present = [name for name in names if name in layers]
        if len({(layers[name].in_features, layers[name].weight.dtype) for name in present}) == 1:
            yield [layers.pop(name) for name in present]
    yield from ([layer] for layer in layers.values())


def _is_plain(layer: nn.Module) -> bool:
    """Not quantised, and with no other code in place of its `forward`."""
    base = layer.base_layer if isinstance(layer, lora.Linear) else layer
    return type(base) is nn.Linear and isinstance(vars(layer).get("forward"), _Part | None)
