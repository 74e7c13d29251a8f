"""An autoregressive model of any size that needs no download."""

from typing import Any, Literal, Self

import torch
from pydantic import model_validator
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from etude.models.causal.network import CausalNetwork
from etude.models.diffusion.scratch import Size, byte_tokenizer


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
