"""A model without its weights: its sizes, and a policy to try settings on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.models import adapters
from etude.models.causal.network import CausalNetwork
from etude.models.causal.routers import ROUTERS
from etude.models.diffusion.families import ADAPTED, is_diffusion
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.loading import configure_routers, tokenizer_source
from etude.models.network import Network, declared_stops
from etude.models.policy import Policy
from etude.models.renderer import TokenizerRenderer
from etude.models.scratch import byte_tokenizer, causal_configuration, configuration
from etude.models.settings import InferenceSettings, ModelSettings
from etude.models.source import SavedAdapter, load_config, load_tokenizer, read_json, reading, split_revision, unstack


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
    base, stack = unstack(settings.name) if Path(settings.name).is_absolute() else (settings.name, [])
    if base and not Path(base).is_absolute():
        base = str(Path(str(_cached_config(base))).parent)  # so that the hub is not asked whether there is a newer one
    network = _weightless_network(settings, base, stack)
    return _diffusion(network, settings) if isinstance(network, DiffusionNetwork) else _causal(network.module, settings)


def weightless_policy(settings: InferenceSettings) -> Policy:
    """On the meta device. Building it refuses the settings that do not suit the architecture or the tokenizer."""
    base, stack = unstack(settings.name) if settings.name else ("", [])
    network = _weightless_network(settings, base, stack)
    tokenizer = load_tokenizer(tokenizer_source(base, stack)) if base else byte_tokenizer()
    with reading(base):
        stops = declared_stops(read_json(base, "generation_config.json").get("eos_token_id")) if base else []
    renderer = TokenizerRenderer(tokenizer, settings, [*stops, *network.stop_tokens], network.context)
    if isinstance(settings, ModelSettings):
        configure_routers(network, settings)
        if settings.lora:
            adapters.attach(network, settings.lora, seed=0)
    return Policy(network, renderer, None, torch.float32)


def _weightless_network(settings: InferenceSettings, base: str, stack: Sequence[SavedAdapter]) -> Network:
    training = settings if isinstance(settings, ModelSettings) else None
    if training and (size := training.scratch):
        if size.causal:
            return _weightless_causal(causal_configuration(size))
        return DiffusionNetwork(configuration(size), mask_token=0)
    config = load_config(base)
    adapted_size = next((own.block_size for own in stack if own.block_size), training and training.adapt_block_size)
    with reading(base):
        if is_diffusion(config):
            return DiffusionNetwork(config, mask_token=0)
        if adapted_size:
            return DiffusionNetwork({**config, ADAPTED: True, "block_size": adapted_size}, mask_token=0)
        repository, revision = split_revision(base)
        return _weightless_causal(AutoConfig.from_pretrained(repository, revision=revision, trust_remote_code=False))


def _weightless_causal(config: Any) -> CausalNetwork:
    with torch.device("meta"):
        return CausalNetwork(AutoModelForCausalLM.from_config(config, trust_remote_code=False), share_prompts=False)


def _diffusion(network: DiffusionNetwork, settings: ModelSettings) -> Outline:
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


def _causal(module: Any, settings: ModelSettings) -> Outline:
    text = module.config.get_text_config(decoder=True)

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
        adapter = lora.rank * sum(sum(each.shape[-2:]) * each.shape[:-2].numel() for each in matrices if each.ndim > 1)
    return (
        sum(weight.numel() for weight in module.parameters()),
        sum(weight.numel() for _, weight in inside),
        sum(weight.numel() for name, weight in inside if ".experts." in name),
        adapter,
    )
