"""Frozen projections in 4 bits, through bitsandbytes."""

import importlib
from typing import cast

import torch
from torch import Tensor, nn

from etude.core.errors import EtudeError


def four_bit(layer: nn.Linear, weight: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """What takes the place of `layer`: its `weight` as NF4, with matrix work in `dtype`."""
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
