"""Every use of a private name of torch or transformers. Check each before raising their bounds in pyproject.toml."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.utils.hub import cached_file


def multiply_in_place(tensors: list[Tensor], factor: float) -> None:
    """With a few kernel launches for all of them."""
    torch._foreach_mul_(tensors, factor)


def with_child(module: nn.Module, name: str, child: nn.Module) -> nn.Module:
    """A shallow copy of `module` in which one child is replaced. `module` itself keeps its own."""
    twin = copy.copy(module)
    twin._modules = {**module._modules, name: child}
    return twin


class UncastBuffers(nn.Module):
    """A module whose own buffers follow it to a device, but keep their precision when it is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, buffer in buffers.items():
            setattr(self, name, buffer.to(self.get_buffer(name).device))
        return self


def can_pack(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype is torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_weight(weight: Tensor) -> Tensor:
    """A copy in oneDNN's own layout, which it would otherwise make anew for every product."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return packed


def packed_linear(states: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(states, packed, bias, "none", [], "")
    return output


def as_slice_of(model: DTensor, part: Tensor) -> DTensor:
    """`DTensor.from_local` would move `part` to the mesh's device."""
    return DTensor(part, model._spec, requires_grad=False)


def silence_redistribution_advice() -> None:
    """torch would advise, at each gathering of experts, on a mesh that FSDP2 itself made."""
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def optional_file(repository: str, file: str, revision: str | None) -> str | None:
    """The local path of a file in a folder or on the hub, or None if there is no such file."""
    return cached_file(repository, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def attention_implementation(config: PreTrainedConfig) -> Any:
    """What `set_attn_implementation` last set. There is no public way to read it."""
    return config._attn_implementation


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """The activation of transformers' fused experts, which differs by architecture."""
    output: Tensor = experts._apply_gate(gate_and_up)
    return output


def normalise_experts(experts: Any, rows: Tensor, expert_of_row: Callable[[], Tensor]) -> Tensor:
    """The norm that a few architectures put on each expert's output."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(rows, expert_of_row()) if has_norm else rows


def expanded_plan(model: Any, plan: dict[str, str]) -> dict[str, str]:
    """A model's `tp_plan` or `ep_plan`, with an entry for each module in place of its wildcards."""
    return dict(model._expand_parallel_plan(plan))


def weight_conversions(model: Any) -> list[Any] | None:
    """Those that its files needed at loading, and that saving reverses. None if it was not loaded."""
    return getattr(model, "_weight_conversions", None)


def set_weight_conversions(model: Any, conversions: list[Any] | None) -> None:
    model._weight_conversions = conversions


@contextmanager
def sharding_before_loading(shard: Callable[[PreTrainedModel], None]) -> Iterator[dict[str, Any]]:
    """Yields options under which `from_pretrained` calls `shard` on the empty model, and reads only local shards.

    transformers offers no way to choose FSDP2's units, and its own would make each chunk of the head an exchange. So
    its step between building the model and filling it is patched.
    """

    def distribute(model: Any, *_: object) -> Any:
        del model.config.distributed_config  # or `save_pretrained` would wait for the other processes
        model.tie_weights()
        shard(model)
        return model

    PreTrainedModel.maybe_distribute_model = staticmethod(distribute)  # type: ignore[method-assign, assignment]
    try:
        yield {"distributed_config": DistributedConfig(tp_size=1)}
    finally:
        del PreTrainedModel.maybe_distribute_model  # the inherited one shows again
