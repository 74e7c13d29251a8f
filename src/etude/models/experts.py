"""A mixture of experts by grouped products: the same few operations, on the same shapes, whatever the router chose."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8
"""Elements. torch's grouped products want each row of a matrix to start at a multiple of 16 bytes."""


def mix_experts(
    states: Tensor, chosen: Tensor, weights: Tensor, count: int, experts: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Sends [tokens, width] states to their `chosen` experts, and sums the outputs by `weights`, both [tokens, k].

    `experts(rows, ends)` gets a row for each choice, sorted by expert, and where each of the `count` experts' rows end.
    """
    by_expert, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(by_expert, torch.arange(count, device=states.device), right=True, out_int32=True)
    outputs = experts(states.index_select(0, order // chosen.shape[1]), ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    by_token = outputs.index_select(0, places).unflatten(0, chosen.shape)
    mixed: Tensor = (by_token * weights[..., None]).sum(1)
    return mixed.to(outputs.dtype)


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`F.linear` of [rows, inputs], each run of rows with its own matrix of [experts, outputs, inputs].

    The weight is cast to the rows' precision, which autocast would not do.
    """
    outputs, inputs = weight.shape[1:]
    weight = weight.to(rows.dtype)
    if outputs % ALIGNMENT or inputs % ALIGNMENT:  # such as an adapter of a low rank
        rows = F.pad(rows, (0, -inputs % ALIGNMENT))
        weight = F.pad(weight, (0, -inputs % ALIGNMENT, 0, -outputs % ALIGNMENT))
    product: Tensor = _grouped_mm(rows.contiguous(), weight.mT, ends)
    return product[:, :outputs]


def reads_ends_on_device(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a grouped product is one kernel. Elsewhere torch reads `ends` back, which a CUDA graph cannot hold."""
    return device.type == "cuda" and dtype is torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


@torch.library.custom_op("etude::grouped_mm", mutates_args=())
def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """torch's own operation runs in any precision, but can be traced, or given fake tensors, only in bfloat16."""
    return F.grouped_mm(left, right, offs=ends)


@_grouped_mm.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = ends.shape if right.dim() == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    rows, matrices, ends = inputs
    ctx.save_for_backward(rows if matrices.requires_grad else None, matrices, ends)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, matrices, ends = ctx.saved_tensors
    gradient = gradient.contiguous()
    of_rows = _grouped_mm(gradient, matrices.mT, ends) if ctx.needs_input_grad[0] else None
    of_matrices = _grouped_mm(gradient.T, rows, ends).mT if ctx.needs_input_grad[1] else None
    return of_rows, of_matrices, None


_grouped_mm.register_autograd(_gradients, setup_context=_keep_inputs)
