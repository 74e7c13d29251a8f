"""Opens a model from the hub or a folder. Only safetensors are read, and none of the model's own code is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from peft import PeftConfig, PeftModel, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.peft_utils import find_adapter_config_file

from etude.core.errors import EtudeError
from etude.models import adapters
from etude.models.causal.network import CausalNetwork
from etude.models.codec import TokenizerCodec
from etude.models.cpu import keep_freed_memory
from etude.models.hardware import choose_device, choose_dtype
from etude.models.policy import Policy
from etude.models.settings import InferenceSettings, ModelSettings

MOST_STACKED_ADAPTERS = 64


@dataclass(frozen=True)
class _SavedAdapter:
    name: str
    config: PeftConfig
    weights: str


def load_policy(settings: InferenceSettings, seed: int = 0) -> Policy:
    """The policy that `settings.name` holds.

    A saved adapter stays an adapter if it has the form of `settings.lora`, and is merged into its base otherwise.
    Without the settings for training, a policy keeps whatever form it was saved in.
    """
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.dtype, device)
    if device.type == "cpu":
        keep_freed_memory()
    training = settings if isinstance(settings, ModelSettings) else None
    trains_base = training is not None and training.lora is None
    with _reading(settings.name):
        base, stack = _unstack(settings.name)
        network = _load_network(base, settings, device, torch.float32 if trains_base else dtype)
        codec = _load_codec([base, *(saved.name for saved in stack)], network, settings)
        lora = training.lora if training else adapters.form_of(stack[-1].config) if stack else None
        continued = stack.pop() if stack and lora and adapters.continues(network, lora, stack[-1].config) else None
        for saved in stack:
            PeftModel.from_pretrained(network.module, saved.name).merge_and_unload()
            vars(network.module).pop("peft_config", None)
        network.module.requires_grad_(trains_base)
        adapter = adapters.attach(network, lora, seed) if lora and (training or continued) else None
        if adapter:
            adapter.active_peft_config.base_model_name_or_path = stack[-1].name if stack else base
        if adapter and continued:
            _fill(adapter, continued)
    policy = Policy(network, codec, adapter, dtype)
    if training and training.activation_checkpointing:
        policy.checkpoint_activations()
    return policy


def _unstack(name: str) -> tuple[str, list[_SavedAdapter]]:
    """The base model under `name`, and the adapters on it from the bottom up."""
    stack: list[_SavedAdapter] = []
    while True:
        is_folder = Path(name).is_dir()
        if Path(name).is_absolute() and not is_folder:
            raise EtudeError(f"The model '{name}' is not a folder. Give a model's folder, a run or a hub id.")
        if not find_adapter_config_file(name):
            return name, stack
        if len(stack) == MOST_STACKED_ADAPTERS:
            raise EtudeError(f"The adapter '{name}' rests on itself, or on over {MOST_STACKED_ADAPTERS} others.")
        file = "adapter_model.safetensors"
        weights = str(Path(name, file).resolve(strict=True)) if is_folder else hf_hub_download(name, file)
        config = PeftConfig.from_pretrained(name)
        stack.insert(0, _SavedAdapter(name, config, weights))
        base = str(config.base_model_name_or_path)
        # A run that started from another run keeps that model inside itself, and names it relatively.
        name = str(Path(name, base).resolve()) if base.startswith(".") and Path(name, base).is_dir() else base


def _load_network(name: str, settings: InferenceSettings, device: torch.device, dtype: torch.dtype) -> CausalNetwork:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise EtudeError(f"The folder {name} holds no model: it has no config.json, and it is not a run.")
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
        raise EtudeError(f"The model '{name}' has {len(faulty)} missing or misshapen weights, such as {faulty[0]}.")
    return CausalNetwork(module, settings.share_prompts)


def _load_codec(names: list[str], network: CausalNetwork, settings: InferenceSettings) -> TokenizerCodec:
    """The tokenizer of the topmost adapter that brings one, or else the base's."""
    name = next((name for name in reversed(names) if Path(name, "tokenizer_config.json").is_file()), names[0])
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not isinstance(tokenizer, PreTrainedTokenizerBase) or not tokenizer.encode("1 a", add_special_tokens=False):
        raise EtudeError(f"The model '{name}' has no tokenizer files. Save its tokenizer beside it.")
    stops: list[int] = []
    for config in (network.module.generation_config, network.config):
        declared = getattr(config, "eos_token_id", None)
        stops += [declared] if isinstance(declared, int) else declared or []
    return TokenizerCodec(tokenizer, settings, stops, getattr(network.config, "max_position_embeddings", None))


def _fill(adapter: PeftModel, saved: _SavedAdapter) -> None:
    report: Any = set_peft_model_state_dict(adapter, load_file(saved.weights))
    if faulty := [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)]:
        raise EtudeError(f"The adapter '{saved.name}' does not fit its base model, at {faulty[0]}.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    # Its bars for reading and writing weights would tear the display. The hub's download bars stay.
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise EtudeError(f"The model '{name}' cannot be loaded: {str(error).strip().splitlines()[0]}") from error
