"""Opens a transformers causal LM. Only safetensors are read."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.pytorch_utils import Conv1D

from etude.core.distributed import SINGLE_PROCESS, ProcessGroup
from etude.core.errors import EtudeError
from etude.models import compat
from etude.models.causal.experts import quantise_experts
from etude.models.causal.network import CausalNetwork, projections
from etude.models.causal.parallel import shard
from etude.models.causal.saving import restore_layout
from etude.models.quantisation import bitsandbytes, four_bit
from etude.models.sharding import Sharding
from etude.models.shards import ShardReader, holds_shards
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
        load: Any = partial(AutoModelForCausalLM.from_pretrained, repository, revision=revision)
        if holds_shards(name):
            load = partial(_from_shards, Path(name), sharding.ranks if sharding else SINGLE_PROCESS)
        module, report = load(
            dtype=dtype,
            device_map=place,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # it would fetch code from the hub, and choose kernels that need have no backward pass
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            **options,
        )
        if faulty := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise EtudeError(f"it has {len(faulty)} missing or misshapen weights, such as {faulty[0]}.")
    if quantise:
        to_four_bits(module, device)
    if not sharding:
        return CausalNetwork(module, share_prompts)
    return sharding.finish_loading(lambda: CausalNetwork(module, share_prompts))


def _from_shards(folder: Path, ranks: ProcessGroup, **options: Any) -> Any:
    """`from_pretrained` on a sharded checkpoint, of which it reads only the slices that this process is to hold."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    module, report = kind.from_pretrained(
        None,
        config=config,
        generation_config=GenerationConfig.from_pretrained(folder),
        state_dict=ShardReader(folder, ranks).tensors(),
        **options,
    )
    module.name_or_path = module.config.name_or_path = str(folder)
    restore_layout(module, folder)
    return module, report


def to_four_bits(model: Any, device: torch.device) -> None:
    """Quantises the layers that LoRA may adapt, one at a time, and moves the model to the device."""
    for name in projections(model):
        layer = model.get_submodule(name)
        weight = layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight
        model.set_submodule(name, four_bit(weight, layer.bias, device, weight.dtype))
    quantise_experts(model, device)
    model.to(device)
