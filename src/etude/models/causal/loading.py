"""Opens a transformers causal LM. Only safetensors are read."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from etude.core.errors import EtudeError
from etude.models import compat
from etude.models.causal.experts import quantise_experts
from etude.models.causal.network import CausalNetwork, projections
from etude.models.quantisation import bitsandbytes, four_bit
from etude.models.sharding import Sharding
from etude.models.source import reading, split_revision


def load_network(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    share_prompts: bool,
    sharding: Sharding | None = None,
    quantise: bool = False,
) -> CausalNetwork:
    """With `quantise`, the model is read into the host's memory, and reaches the device in 4 bits."""
    if quantise:
        bitsandbytes()  # if it is missing, say so before the weights are read
    # With its index, or the loader's threads take cuda:0.
    place = torch.empty(0, device="cpu" if quantise else device).device
    repository, revision = split_revision(name)
    loading: AbstractContextManager[dict[str, Any]]
    loading = compat.sharding_before_loading(partial(shard, sharding=sharding)) if sharding else nullcontext({})
    with reading(name), loading as options:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            repository,
            revision=revision,
            dtype=dtype,
            device_map=place,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # it would fetch code from the hub, and choose kernels that need have no backward pass
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            **options,
        )
        module, report = loaded
        if faulty := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise EtudeError(f"it has {len(faulty)} missing or misshapen weights, such as {faulty[0]}.")
    if quantise:
        to_four_bits(module, device)
    if not sharding:
        return CausalNetwork(module, share_prompts)
    module.requires_grad_(False)  # until it is known what trains: FSDP2 wants one dtype among that
    return sharding.finish_loading(lambda: CausalNetwork(module, share_prompts))


def to_four_bits(model: Any, device: torch.device) -> None:
    """Quantises the layers that LoRA may adapt, one at a time, and moves the model to the device."""
    for name in projections(model):
        layer = model.get_submodule(name)
        weight = layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight
        model.set_submodule(name, four_bit(weight, layer.bias, device, weight.dtype))
    quantise_experts(model, device)
    model.to(device)


def shard(model: Any, sharding: Sharding) -> None:
    """Shards a transformers model layer by layer, after dividing its experts if `sharding` asks for that."""
    plan = {}
    if mesh := sharding.expert_mesh:
        plan = compat.expert_parallel_plan(model)
        apply_expert_parallelism(model, mesh["ep"], mesh["tp"], plan, ep_implementation="all_to_all")
    experts = [model.get_submodule(name) for name, style in plan.items() if style == "ep_dispatch_experts"]
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    sharding.apply(model, layers, experts)
