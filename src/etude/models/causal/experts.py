"""transformers' fused experts with a LoRA adapter, in 4 bits, or both.

peft would add the adapter to the whole stack of weights at every pass, and in bfloat16 that rounds small updates away.
Here it is applied to the tokens, as for any other layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import ExpertsInterface

from etude.models import compat
from etude.models.experts import grouped_linear, mix_experts
from etude.models.quantisation import FourBitTensor

IMPLEMENTATION = "etude"


def fused_experts(module: nn.Module) -> dict[str, Any]:
    """The modules that hold all of a layer's experts in stacked weights, by name."""
    return {name: child for name, child in module.named_modules() if hasattr(child, "is_concatenated")}


def stacks_of(experts: Any) -> tuple[str, str]:
    """The names of its two stacked weights."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def quantise_experts(model: Any, device: torch.device) -> None:
    """Each stack gives way to a stand-in of its shape, which peft needs. That takes no memory, and reads as NaN."""
    for experts in fused_experts(model).values():
        experts.four_bit = {}
        for name in stacks_of(experts):
            weight = getattr(experts, name).detach()
            experts.four_bit[name] = FourBitTensor.of(weight.to(device))
            stand_in = torch.full((), torch.nan, dtype=weight.dtype, device=device).expand(weight.shape)
            setattr(experts, name, nn.Parameter(stand_in, requires_grad=False))
        model.set_experts_implementation(IMPLEMENTATION)


def apply_unmerged(model: Any) -> None:
    """Takes over from the wrappers that peft has put around the experts. They still hold and save the adapter."""
    for wrapper in (layer for layer in model.modules() if type(layer) is ParamWrapper):
        experts: Any = wrapper.get_base_layer()
        wrapper.__class__ = _ExpertsAdapter
        experts.adapters = {**getattr(experts, "adapters", {}), wrapper.parameter_name: wrapper}
        weight = wrapper.get_param()
        is_divided = isinstance(weight, DTensor) and experts.num_experts < len(weight)
        experts.first_expert = weight.device_mesh.get_local_rank("ep") * experts.num_experts if is_divided else 0
        model.set_experts_implementation(IMPLEMENTATION)


class _ExpertsAdapter(ParamWrapper):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = self.base_layer(x, *args, **kwargs)
        return output

    def product(self, rows: Tensor, ends: Tensor, first: int) -> Tensor:
        """What the adapters of the experts from `first` on add to their rows' outputs."""
        down, up = (matrix.get_parameter("default.weight") for matrix in (self.lora_A, self.lora_B))
        own = slice(first, first + len(ends))
        # peft's layouts are [experts * rank, in] and [out, rank * experts].
        down = down.unflatten(0, (self.num_experts, -1))[own]
        up = up.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)[own].contiguous()
        return grouped_linear(grouped_linear(rows, down, ends) * self.scaling["default"], up, ends)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def run(rows: Tensor, ends: Tensor) -> Tensor:
        def expert_of_row() -> Tensor:
            return torch.searchsorted(ends, torch.arange(len(rows), device=ends.device, dtype=ends.dtype), right=True)

        first, second = stacks_of(experts)
        inner = _project(experts, first, rows, ends, expert_of_row)
        inner = compat.apply_gate(experts, inner) if experts.has_gate else experts.act_fn(inner)
        return compat.normalise_experts(experts, _project(experts, second, inner, ends, expert_of_row), expert_of_row)

    return mix_experts(hidden_states, top_k_index, top_k_weights, experts.num_experts, run)


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor, expert_of_row: Callable[[], Tensor]) -> Tensor:
    weight = experts.four_bit[name].expand() if hasattr(experts, "four_bit") else getattr(experts, name)
    output = grouped_linear(rows, weight.mT if experts.is_transposed else weight, ends)
    if experts.has_bias:
        output = output + getattr(experts, f"{name}_bias")[expert_of_row()]
    if adapter := getattr(experts, "adapters", {}).get(name):
        output = output + adapter.product(rows, ends, experts.first_expert)
    return output


ExpertsInterface.register(IMPLEMENTATION, _forward)
