"""Divides a transformers model among the processes, by its own plans for tensor and expert parallelism."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.torch_version import TorchVersion
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.core.errors import EtudeError
from etude.models import compat
from etude.models.sharding import Sharding

PLANS_SINCE = "5.25"
"""The first transformers whose plans can be combined with each other and with FSDP2."""

_STYLES = {
    **{style: style for style in ("colwise", "colwise_gather_output", "rowwise", "rowwise_split_input")},
    "replicated_with_grad_allreduce": "replicated_with_grad_allreduce",
    "unit_colwise": "colwise",  # these two differ only if the heads do not divide evenly
    "unit_rowwise": "rowwise",
}
"""Those that leave each process one block of a weight, which is all that a distributed checkpoint can describe."""


def shard(model: Any, sharding: Sharding) -> None:
    """Divides the heads and the experts if `sharding` asks for that, and then shards what is left, layer by layer."""
    dims = sharding.dims
    if sharding.layers_exchange and TorchVersion(transformers.__version__) < PLANS_SINCE:
        key = "tensor" if dims.tensor > 1 else "experts"
        raise EtudeError(
            f"parallel.{key} needs transformers {PLANS_SINCE} or later, and this is {transformers.__version__}."
        )
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, GradientCheckpointingLayer)}
    if dims.tensor > 1:
        _divide_heads(model, layers, sharding.tensor_mesh)
    experts = _divide_experts(model, sharding.expert_mesh, sharding.tensor_mesh) if sharding.expert_mesh else []
    sharding.apply(model, layers.values(), experts)


def _divide_heads(model: Any, layers: Mapping[str, nn.Module], mesh: DeviceMesh) -> None:
    """Inside the layers only. The head runs in chunks on the trained tokens, and would exchange logits for each."""
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % mesh.size():
        raise EtudeError(f"parallel.tensor is {mesh.size()}, which does not divide its {heads} key-value heads.")
    inside = tuple(f"{name}." for name in layers)
    plan = compat.expanded_plan(model, model.tp_plan)
    plan = {name: style for name, style in plan.items() if name.startswith(inside) and ".experts" not in name}
    if unknown := sorted(set(plan.values()) - _STYLES.keys()):
        raise EtudeError(f"etude cannot follow its plan for tensor parallelism ({unknown[0]}). Remove parallel.tensor.")
    styles = importlib.import_module("transformers.distributed.tensor_parallel")
    styles.apply_tensor_parallelism(model, mesh, {name: _STYLES[style] for name, style in plan.items()})
    # A recomputed layer keeps the input that `forward` is called with, which is thus a share of the states.
    for layer in layers.values():
        layer.register_forward_pre_hook(functools.partial(_keep_share, mesh))
        layer.forward = functools.partial(_with_whole_states, mesh, layer.forward)


def _keep_share(mesh: DeviceMesh, layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    states = DTensor.from_local(arguments[0], mesh, [Replicate()])
    return (states.redistribute(placements=[Shard(states.ndim - 1)]).to_local(), *arguments[1:])


def _with_whole_states(mesh: DeviceMesh, forward: Callable[..., Any], share: Tensor, *rest: Any, **options: Any) -> Any:
    return forward(DTensor.from_local(share, mesh, [Shard(share.ndim - 1)]).full_tensor(), *rest, **options)


def _divide_experts(model: Any, mesh: DeviceMesh, tensor_mesh: DeviceMesh) -> list[nn.Module]:
    plan = compat.expanded_plan(model, model.ep_plan)
    styles = importlib.import_module("transformers.distributed.expert_parallel")
    styles.apply_expert_parallelism(model, mesh, tensor_mesh, plan, ep_implementation="all_to_all")
    return [model.get_submodule(name) for name, style in plan.items() if style == "ep_dispatch_experts"]
