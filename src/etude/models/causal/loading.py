"""Opens a transformers causal LM. Only safetensors are read."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from etude.core.errors import EtudeError
from etude.models.causal.network import CausalNetwork
from etude.models.source import reading


def load_network(name: str, device: torch.device, dtype: torch.dtype, share_prompts: bool) -> CausalNetwork:
    with reading(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
        module, report = loaded
        if faulty := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise EtudeError(f"it has {len(faulty)} missing or misshapen weights, such as {faulty[0]}.")
    return CausalNetwork(module, share_prompts)
