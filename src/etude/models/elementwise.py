"""RMSNorm and SwiGLU that go over their activations fewer times, and keep fewer of them for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation

_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3", "Granite", "DeepseekV3")
NORMS = frozenset(f"{family}RMSNorm" for family in (*_LIKE_LLAMA, "Mixtral", "Phi3"))
MLPS = frozenset(f"{family}MLP" for family in (*_LIKE_LLAMA, "Qwen3_5", "Qwen3_5Moe"))
"""transformers' classes that compute just what Llama's do. A test checks each."""


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    if weight.dtype is not states.dtype:  # under autocast; the fused kernel takes one dtype
        return weight * F.rms_norm(states, weight.shape, None, eps)
    if states.requires_grad and states.is_cpu and states.dtype is torch.float32:
        return _cpu_rms_norm(states, weight, eps)
    return F.rms_norm(states, weight.shape, weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _swiglu(gate, up) if gate.requires_grad or up.requires_grad else F.silu(gate).mul_(up)


class _CpuRMSNorm(torch.autograd.Function):
    """torch has a fused backward pass for RMSNorm only on accelerators, but has one for LayerNorm everywhere."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        # Rounded as in `F.rms_norm`, so that equal weights score alike with and without a gradient.
        scale = (states.square().mean(-1, keepdim=True) + eps).rsqrt()
        context.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = context.saved_tensors
        gradient, wanted = gradient.contiguous(), [True, context.needs_input_grad[1], False]
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, states, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # Told that the mean is 0, LayerNorm differs by one term: it takes each row's mean out of the gradient.
        return of_states.add_((gradient @ weight).unsqueeze(-1) * scale / len(weight)), of_weight, None


class _SwiGLU(torch.autograd.Function):
    """Computes SiLU again in the backward pass. Its result would be about a sixth of all that a layer keeps."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), F.silu(gate).mul_(gradient)


_cpu_rms_norm: Callable[..., Tensor] = _CpuRMSNorm.apply
_swiglu: Callable[..., Tensor] = _SwiGLU.apply


def fuse_elementwise(module: nn.Module) -> None:
    """Has a transformers model's norms and MLPs call the functions above, where they are known to be the same."""
    for layer in module.modules():
        kind: Any = type(layer)
        if kind.__name__ in NORMS:
            layer.__class__ = _with_forward(kind, _norm_forward)
        elif kind.__name__ in MLPS and isinstance(layer.act_fn, nn.SiLU | SiLUActivation):
            layer.__class__ = _with_forward(kind, _mlp_forward)


@functools.cache
def _with_forward(kind: Any, forward: Callable[..., Tensor]) -> type[nn.Module]:
    return type(kind.__name__, (kind,), {"forward": forward})


def _norm_forward(norm: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    output: Tensor = mlp.down_proj(swiglu(mlp.gate_proj(x), mlp.up_proj(x)))
    return output
