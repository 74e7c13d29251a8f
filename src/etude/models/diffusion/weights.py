"""Reads and writes a decoder's weights under a vendor's names, and quantises them to 4 bits."""

import importlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from etude.core.errors import EtudeError
from etude.models.diffusion.families import Family

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9

_DERIVED = ("lm_head.weight", "rotary_emb.inv_freq")
"""Some checkpoints store these though they follow from the rest: a tied head, and RoPE's frequencies."""


def read(module: nn.Module, family: Family, files: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Each weight under the decoder's name, one at a time, once every name and shape has been checked.

    Files are read rather than mapped, so that their pages do not stay in the process beside the model.
    """
    expected = _by_vendor_name(module, family)
    found: dict[str, list[int]] = {}
    for file in files:
        with safe_open(file, "pt", backend="pread") as shard:
            found |= {name: shard.get_slice(name).get_shape() for name in shard.offset_keys()}
    for name, parts in expected.items():
        shape = [sum(map(len, parts.values())), *next(iter(parts.values())).shape[1:]]
        if name not in found:
            raise EtudeError(f"the weight {name} is missing.")
        if found[name] != shape:
            raise EtudeError(f"the weight {name} has the shape {found[name]}, where config.json implies {shape}.")
    for name in found:
        if name not in expected and not name.endswith(_DERIVED):
            raise EtudeError(f"the weight {name} has no place in the model that config.json describes.")
    for file in files:
        with safe_open(file, "pt", backend="pread") as shard:
            for name in filter(expected.__contains__, shard.offset_keys()):
                parts = expected[name]
                yield from zip(parts, shard.get_tensor(name).split(list(map(len, parts.values()))), strict=True)


def write(module: nn.Module, family: Family, folder: Path, shard_bytes: int) -> None:
    tensors = {}
    for name, parts in _by_vendor_name(module, family).items():
        first, *others = parts.values()
        if not first.is_floating_point():
            raise EtudeError("A model held in 4 bits cannot be saved. Save its adapter, or load it unquantised.")
        tensors[name] = torch.cat([first, *others]) if others else first
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=shard_bytes)
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")


def _by_vendor_name(module: nn.Module, family: Family) -> dict[str, dict[str, Tensor]]:
    stacks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in module.state_dict().items():
        stacks[family.vendor_name(name)][name] = tensor
    return dict(stacks)


def four_bit(layer: nn.Linear, weight: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A frozen bitsandbytes layer to replace `layer`: its `weight` as NF4, with matrix work in `dtype`."""
    try:
        layers = importlib.import_module("bitsandbytes.nn")
    except ImportError:
        raise EtudeError("4-bit weights need bitsandbytes. Install the extra: pip install 'etude[4bit]'.") from None
    quantised = layers.Linear4bit(layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta")
    quantised.weight = layers.Params4bit(weight.to(dtype), requires_grad=False, quant_type="nf4").to(device)
    quantised.bias = layer.bias
    # Its CPU kernel for inference repacks the weights in place, after which no gradient passes through them.
    quantised.support_avx512bf16_for_cpu = False
    return cast(nn.Module, quantised).eval()
