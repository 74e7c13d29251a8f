"""How the families of diffusion models differ: in what they compute, and in their vendors' names for it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from etude.core.errors import EtudeError


@dataclass(frozen=True, slots=True)
class Routing:
    """LLaDA2's mixture of experts."""

    dense_layers: int
    """How many of the first layers have a plain MLP instead."""
    experts: int
    width: int
    shared_width: int
    chosen: int
    groups: int
    chosen_groups: int
    scale: float


@dataclass(frozen=True, slots=True)
class Architecture:
    """Everything in which the families' computations differ."""

    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    rope_theta: float
    rotary_dim: int
    """RoPE covers this many of a head's first dimensions."""
    attention: Literal["bidirectional", "blocks", "answer_blocks"]
    """`blocks` are counted from the prompt's first token. `answer_blocks` follow a causal prompt."""
    block_size: int
    """Used unless a row asks for another."""
    shift: int = 0
    """Position i is predicted from the state at i - shift."""
    float32_rope: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    routing: Routing | None = None


Config = Mapping[str, Any]

ADAPTED = "block_diffusion"
"""The switch that marks an autoregressive architecture's configuration as a diffusion model's."""

_PLAIN: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "rope_scaling": (),
    "quantization_config": (),
    "use_sliding_window": (False,),
}
_HARMLESS = {
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits", "debug"),
    *("flash_attention", "fuse_cross_entropy", "gradient_checkpointing", "micro_forward", "skip_checkpoint"),
    *("use_deepep", "is_llama_config", "attention_layer_norm_with_affine", "_attn_implementation_autoset"),
}
"""Switches that leave the logits as they are."""


@dataclass(frozen=True)
class Family:
    """Translates a vendor's configuration and weight names into the decoder's."""

    class_name: str
    read: Callable[[Config], Architecture]
    switches: Mapping[str, tuple[Any, ...]]
    """The values that the decoder implements. A switch may also be null or absent."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Patterns in the decoder's weight names, and what the vendor has there. Weights of one name are joined."""

    def architecture(self, config: Config) -> Architecture:
        switches = {**_PLAIN, **self.switches}
        for key, value in config.items():
            is_unknown = value is True and key not in switches and key not in _HARMLESS
            if is_unknown or (key in switches and value not in (None, *switches[key])):
                raise EtudeError(f"its config.json sets {key} to {value!r}, which etude does not implement.")
        try:
            return self.read(config)
        except KeyError as error:
            raise EtudeError(f"its config.json lacks {error}.") from None
        except (TypeError, ZeroDivisionError) as error:
            raise EtudeError(f"its config.json has a size that is not a positive number ({error}).") from None

    def vendor_name(self, name: str) -> str:
        for pattern, replacement in self.names.items():
            name = re.sub(pattern, replacement, name)
        return name


def is_diffusion(config: Config) -> bool:
    return config.get("model_type") in _DIFFUSION or bool(config.get(ADAPTED))


def family_of(config: Config) -> Family:
    families = _AUTOREGRESSIVE if config.get(ADAPTED) else _DIFFUSION
    family = families.get(str(config.get("model_type")))
    classes = config.get("architectures")
    # LLaDA-MoE has LLaDA's model type.
    if family is None or (classes and family.class_name not in classes):
        known = ", ".join(family.class_name for family in families.values())
        found = classes[0] if classes else config.get("model_type")
        raise EtudeError(f"its architecture {found} is none of those that run as diffusion models: {known}.")
    return family


def _llama_like(config: Config, **traits: Any) -> Architecture:
    rope = {**config, **(config.get("rope_parameters") or {})}
    if rope.get("rope_type", "default") != "default":
        raise EtudeError(f"its config.json asks for the RoPE scaling {rope['rope_type']!r}, which etude lacks.")
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or width // heads
    return Architecture(
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        width=width,
        layers=config["num_hidden_layers"],
        heads=heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        mlp_width=config["intermediate_size"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=rope.get("rope_theta", 10_000),
        rotary_dim=int(head_dim * rope.get("partial_rotary_factor", 1)),
        tied=bool(config.get("tie_word_embeddings")),
        **traits,
    )


def _llada(config: Config) -> Architecture:
    renamed = {
        "vocab_size": config.get("embedding_size") or config["vocab_size"],
        "max_position_embeddings": config["max_sequence_length"],
        "hidden_size": config["d_model"],
        "num_hidden_layers": config["n_layers"],
        "num_attention_heads": config["n_heads"],
        "num_key_value_heads": config.get("n_kv_heads"),
        "intermediate_size": config.get("mlp_hidden_size") or config["mlp_ratio"] * config["d_model"],
    }
    precise = config.get("rope_full_precision", True)
    return _llama_like({**config, **renamed}, attention="bidirectional", block_size=32, float32_rope=precise)


def _llada2(config: Config) -> Architecture:
    routing = Routing(
        dense_layers=config["first_k_dense_replace"],
        experts=config["num_experts"],
        width=config["moe_intermediate_size"],
        shared_width=config["moe_intermediate_size"] * (config["num_shared_experts"] or 0),
        chosen=config["num_experts_per_tok"],
        groups=config["n_group"],
        chosen_groups=config["topk_group"],
        scale=config["routed_scaling_factor"],
    )
    return _llama_like(config, attention="blocks", block_size=32, qk_norm=True, routing=routing)


def _dream(config: Config) -> Architecture:
    return _llama_like(config, attention="bidirectional", block_size=32, shift=1, qkv_bias=True)


def _sdar(config: Config) -> Architecture:
    return _llama_like(config, attention="blocks", block_size=config.get("block_size") or 4, qk_norm=True)


def _adapted(class_name: str, **traits: bool) -> Family:
    """The prompt stays causal and the shift stays, so that the model starts as near as it can to what it knows."""

    def read(config: Config) -> Architecture:
        return _llama_like(config, attention="answer_blocks", block_size=config["block_size"], shift=1, **traits)

    return Family(class_name, read, {**_off("attention_bias", "mlp_bias"), **_free("tie_word_embeddings", ADAPTED)})


def _off(*keys: str) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(keys, (False,))


def _on(*keys: str) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(keys, (True,))


def _free(*keys: str) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(keys, (False, True))


_DIFFUSION = {
    "llada": Family(
        "LLaDAModelLM",
        _llada,
        switches={
            "block_type": ("llama",),
            "layer_norm_type": ("rms",),
            "activation_type": ("silu",),
            "block_group_size": (1,),
            "clip_qkv": (),
            **_on("rope", "layer_norm_with_affine"),
            **_off("alibi", "include_bias", "include_qkv_bias", "bias_for_layer_norm", "attention_layer_norm"),
            **_off("input_emb_norm", "scale_logits", "weight_tying", "multi_query_attention"),
            **_free("rope_full_precision"),
        },
        names={
            r"^model\.": "model.transformer.",
            "^lm_head": "model.transformer.ff_out",
            "embed_tokens": "wte",
            r"\.layers\.": ".blocks.",
            r"\.norm\.": ".ln_f.",
            "input_layernorm": "attn_norm",
            "post_attention_layernorm": "ff_norm",
            r"self_attn\.|mlp\.": "",
            "o_proj": "attn_out",
            "gate_proj": "ff_proj",
            "down_proj": "ff_out",
        },
    ),
    "llada2_moe": Family(
        "LLaDA2MoeModelLM",
        _llada2,
        switches={
            "score_function": ("sigmoid",),
            "router_dtype": ("fp32",),
            **_on("use_qk_norm", "use_rmsnorm", "norm_topk_prob", "moe_router_enable_expert_bias"),
            **_off("use_bias", "use_qkv_bias", "norm_head", "norm_softmax", "using_split_qkv_in_self_attention"),
            **_free("tie_word_embeddings"),
        },
        names={
            "embed_tokens": "word_embeddings",
            "self_attn": "attention",
            "[qkv]_proj": "query_key_value",
            "q_norm": "query_layernorm",
            "k_norm": "key_layernorm",
            "o_proj": "dense",
        },
    ),
    "Dream": Family("DreamModel", _dream, {**_off("use_mrope"), **_free("tie_word_embeddings")}),
    "sdar": Family("SDARForCausalLM", _sdar, {**_off("attention_bias"), **_free("tie_word_embeddings")}),
}
_AUTOREGRESSIVE = {
    "llama": _adapted("LlamaForCausalLM"),
    "qwen2": _adapted("Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": _adapted("Qwen3ForCausalLM", qk_norm=True),
}
