"""Models of any size that need no download, diffusion or autoregressive: configuration, weights and tokenizer."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from etude.models.causal.network import CausalNetwork
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.settings import Scratch, Size

_STOP, _TURN, _MASK = "<|endoftext|>", "<|turn|>", "<|mask|>"
_MARKER, _SPARE_BYTE = "\\block", "\xff"  # b1's marker takes the place of a byte that UTF-8 never uses
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_TOKENS = [*(_MARKER if byte == _SPARE_BYTE else byte for byte in _BYTES), _STOP, _TURN, _MASK]
_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    f"{{{{ '{_STOP}' if message.role == 'assistant' else '{_TURN}' }}}}"
    "{% endfor %}"
)


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """One token per byte and one for b1's marker, and a chat template that spends one token per message."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([_MARKER])
    backend.add_special_tokens([_STOP, _TURN, _MASK])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_TEMPLATE, eos_token=_STOP, pad_token=_STOP, mask_token=_MASK
    )


def from_scratch(size: Size, seed: int, device: torch.device, dtype: torch.dtype) -> DiffusionNetwork:
    """A diffusion model with random weights, for `byte_tokenizer`."""
    return randomise(DiffusionNetwork(configuration(size), _TOKENS.index(_MASK)), seed, device, dtype)


def randomise(network: DiffusionNetwork, seed: int, device: torch.device, dtype: torch.dtype) -> DiffusionNetwork:
    """Gives a dense model its first weights, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    for layer in network.module.to_empty(device="cpu").modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=(3 * layer.in_features) ** -0.5, generator=generator)
        elif isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=layer.embedding_dim**-0.5, generator=generator)
        elif isinstance(layer, nn.RMSNorm):
            layer.reset_parameters()
    network.module.to(device, dtype)
    return network


def configuration(size: Size) -> dict[str, Any]:
    stop = _TOKENS.index(_STOP)
    common = {"eos_token_id": stop, "pad_token_id": stop, "mask_token_id": _TOKENS.index(_MASK)}
    common |= {"vocab_size": len(_TOKENS), "rope_theta": 10_000}
    if size.block_size:
        return {
            "architectures": ["SDARForCausalLM"],
            "model_type": "sdar",
            "hidden_size": size.width,
            "intermediate_size": 3 * size.width,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.heads,
            "num_key_value_heads": size.heads,
            "head_dim": size.width // size.heads,
            "max_position_embeddings": size.context,
            "block_size": size.block_size,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            **common,
        }
    return {
        "architectures": ["LLaDAModelLM"],
        "model_type": "llada",
        "d_model": size.width,
        "mlp_hidden_size": 3 * size.width,
        "n_layers": size.layers,
        "n_heads": size.heads,
        "n_kv_heads": size.heads,
        "max_sequence_length": size.context,
        "embedding_size": None,
        "rms_norm_eps": 1e-5,
        # The vendor's class has other defaults for these.
        "block_type": "llama",
        "layer_norm_type": "rms",
        "activation_type": "silu",
        "rope": True,
        "rope_full_precision": False,
        "include_bias": False,
        "weight_tying": False,
        **common,
    }


def causal_from_scratch(size: Scratch, seed: int, device: torch.device, share_prompts: bool) -> CausalNetwork:
    """An autoregressive model with random weights, the same on every device, for `byte_tokenizer`."""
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
