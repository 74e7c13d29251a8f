"""Opens a transformers causal LM. Only safetensors are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.core.errors import EtudeError
from etude.models.causal.network import CausalNetwork
from etude.models.sharding import Sharding
from etude.models.source import reading, split_revision


def load_network(
    name: str, device: torch.device, dtype: torch.dtype, share_prompts: bool, sharding: Sharding | None = None
) -> CausalNetwork:
    repository, revision = split_revision(name)
    with reading(name), _slicing_first(sharding) as options:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            repository,
            revision=revision,
            dtype=dtype,
            device_map=torch.empty(0, device=device).device,  # with its index, or the loader's threads take cuda:0
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            **options,
        )
        module, report = loaded
        if faulty := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise EtudeError(f"it has {len(faulty)} missing or misshapen weights, such as {faulty[0]}.")
    if not sharding:
        return CausalNetwork(module, share_prompts)
    module.requires_grad_(False)  # until it is known what trains: FSDP2 wants one dtype among that
    return sharding.finish_loading(lambda: CausalNetwork(module, share_prompts))


def shard(model: Any, sharding: Sharding) -> None:
    """Shards a transformers model layer by layer, after dividing its experts if `sharding` asks for that."""
    plan = {}
    if mesh := sharding.expert_mesh:
        plan = model._expand_parallel_plan(model.ep_plan)
        apply_expert_parallelism(model, mesh["ep"], mesh["tp"], plan, ep_implementation="all_to_all")
    experts = [model.get_submodule(name) for name, style in plan.items() if style == "ep_dispatch_experts"]
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    sharding.apply(model, layers, experts)


@contextmanager
def _slicing_first(sharding: Sharding | None) -> Iterator[dict[str, Any]]:
    """Options under which transformers reads only this process's slice of each weight.

    It offers no way to choose FSDP2's units, and its own would make each chunk of the head an exchange. So etude's
    step stands in for its own, between building the empty model and filling it.
    """
    if not sharding:
        yield {}
        return

    def distribute(model: Any, *_: object) -> Any:
        del model.config.distributed_config  # or `save_pretrained` would wait for the other processes
        model.tie_weights()
        shard(model, sharding)
        return model

    PreTrainedModel.maybe_distribute_model = staticmethod(distribute)  # type: ignore[method-assign, assignment]
    try:
        yield {"distributed_config": DistributedConfig()}
    finally:
        del PreTrainedModel.maybe_distribute_model  # the inherited one shows again
