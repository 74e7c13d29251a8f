"""A model's sizes, from its configuration alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.models.causal.routers import ROUTERS
from etude.models.causal.scratch import causal_configuration
from etude.models.diffusion.families import ADAPTED, is_diffusion
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.diffusion.scratch import configuration
from etude.models.settings import ModelSettings
from etude.models.source import load_config, reading, split_revision, unstack


@dataclass(frozen=True)
class Outline:
    parameters: int
    in_layers: int
    """Of those, in the repeated layers."""
    in_experts: int
    in_adapter: int
    layers: int
    attending_layers: int
    width: int
    mlp_width: int
    """Of all the MLPs that one token passes through in a layer."""
    heads: int
    key_heads: int
    head_dim: int
    vocabulary: int
    context: int | None
    shares_prompts: bool


def is_at_hand(settings: ModelSettings) -> bool:
    """Whether `outline` would download nothing."""
    return bool(settings.scratch) or Path(settings.name).is_absolute() or isinstance(_cached_config(settings.name), str)


def _cached_config(name: str) -> object:
    repository, revision = split_revision(name)
    return try_to_load_from_cache(repository, "config.json", revision=revision)


def outline(settings: ModelSettings) -> Outline:
    if settings.scratch:
        size = settings.scratch
        return (
            _causal(causal_configuration(size), settings) if size.causal else _diffusion(configuration(size), settings)
        )
    base, stack = unstack(settings.name) if Path(settings.name).is_absolute() else (settings.name, [])
    # The cached file's own folder, so that the hub is not asked whether there is a newer one.
    folder = base if Path(base).is_absolute() else str(Path(str(_cached_config(base))).parent)
    config = load_config(folder)
    with reading(base):
        if settings.adapt_block_size or any(saved.block_size for saved in stack):
            return _diffusion({**config, ADAPTED: True, "block_size": 1}, settings)
        if is_diffusion(config):
            return _diffusion(config, settings)
        return _causal(AutoConfig.from_pretrained(folder, trust_remote_code=False), settings)


def _diffusion(config: dict[str, Any], settings: ModelSettings) -> Outline:
    network = DiffusionNetwork(config, mask_token=0)
    shape, routing = network.architecture, network.architecture.routing
    return Outline(
        *_counts(network.module, list(network.layers()), settings),
        layers=shape.layers,
        attending_layers=shape.layers,
        width=shape.width,
        mlp_width=routing.chosen * routing.width + routing.shared_width if routing else shape.mlp_width,
        heads=shape.heads,
        key_heads=shape.key_heads,
        head_dim=shape.head_dim,
        vocabulary=shape.vocabulary,
        context=shape.context,
        shares_prompts=network.shares_prompts,
    )


def _causal(config: Any, settings: ModelSettings) -> Outline:
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    text = config.get_text_config(decoder=True)

    def size(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(text, name, None), int)), 0)

    layers: list[nn.Module] = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * len(layers)
    attending = sum(kind in ("full_attention", "sliding_attention") for kind in kinds)
    width, heads = size("hidden_size"), size("num_attention_heads") or 1
    routed = size("num_experts_per_tok") * size("moe_intermediate_size", "intermediate_size")
    return Outline(
        *_counts(module, layers, settings),
        layers=len(layers),
        attending_layers=attending,
        width=width,
        mlp_width=routed + size("shared_expert_intermediate_size") or size("intermediate_size") or 4 * width,
        heads=heads,
        key_heads=size("num_key_value_heads") or heads,
        head_dim=size("head_dim") or width // heads,
        vocabulary=size("vocab_size"),
        context=size("max_position_embeddings") or None,
        shares_prompts=settings.share_prompts and attending == len(kinds),
    )


def _counts(module: nn.Module, layers: list[nn.Module], settings: ModelSettings) -> tuple[int, int, int, int]:
    inside = [pair for layer in layers for pair in layer.named_parameters()]
    adapter = 0
    if lora := settings.lora:
        endings = tuple(f"{target}.weight" for target in lora.targets or ("",))
        matrices = (each for name, each in inside if name.endswith(endings) and name.split(".")[-2] not in ROUTERS)
        adapter = lora.rank * sum(sum(matrix.shape) for matrix in matrices if matrix.ndim == 2)
    return (
        sum(weight.numel() for weight in module.parameters()),
        sum(weight.numel() for _, weight in inside),
        sum(weight.numel() for name, weight in inside if ".experts." in name),
        adapter,
    )
