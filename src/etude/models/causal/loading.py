"""Opens a transformers causal LM. Only safetensors are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from pydantic import model_validator
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.core.errors import EtudeError
from etude.models.causal.network import CausalNetwork
from etude.models.diffusion.scratch import Size, byte_tokenizer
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
    return sharding.settle(lambda: CausalNetwork(module, share_prompts))


def shard(model: Any, sharding: Sharding) -> None:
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


# An autoregressive model of any size that needs no download.


class Scratch(Size):
    causal: Literal["qwen3", "qwen3_5_moe"] | None = None
    """Makes it autoregressive, with this architecture. Otherwise it is a diffusion model."""

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if self.causal and self.block_size:
            raise ValueError("block_size is for diffusion models, and causal makes an autoregressive one. Keep one.")
        return self


def causal_from_scratch(size: Scratch, seed: int, device: torch.device, share_prompts: bool) -> CausalNetwork:
    """A model with random weights, the same on every device, for `byte_tokenizer`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = AutoModelForCausalLM.from_config(causal_configuration(size), dtype=torch.float32)
    return CausalNetwork(module.to(device), share_prompts)


def causal_configuration(size: Scratch) -> PreTrainedConfig:
    tokenizer, head = byte_tokenizer(), size.width // size.heads
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "hidden_size": size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads,
        "head_dim": head,
        "max_position_embeddings": size.context,
        "initializer_range": (3 * size.width) ** -0.5,
    }
    if size.causal == "qwen3":
        return AutoConfig.for_model("qwen3", intermediate_size=3 * size.width, **settings)
    # Three Gated DeltaNet layers to one of attention, which comes last.
    kinds = ["linear_attention" if left % 4 else "full_attention" for left in reversed(range(size.layers))]
    settings |= {"linear_key_head_dim": head, "linear_value_head_dim": head, "layer_types": kinds}
    settings |= {"linear_num_key_heads": size.heads, "linear_num_value_heads": size.heads}
    settings |= {"moe_intermediate_size": size.width, "shared_expert_intermediate_size": size.width}
    return AutoConfig.for_model("qwen3_5_moe_text", num_experts=4, num_experts_per_tok=2, **settings)
