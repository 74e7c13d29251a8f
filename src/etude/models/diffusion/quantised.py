"""Frozen projections in 4 bits, through bitsandbytes."""

import torch
from torch import Tensor, nn

from etude.core.errors import EtudeError


def four_bit(layer: nn.Linear, weight: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """What takes the place of `layer`: its `weight` as NF4, with matrix work in `dtype`."""
    try:
        from bitsandbytes.nn.modules import Linear4bit, Params4bit
    except ImportError:
        raise EtudeError("4-bit weights need bitsandbytes. Install the extra: pip install 'etude[4bit]'.") from None
    quantised = Linear4bit(layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta")
    quantised.weight = Params4bit(weight.to(dtype), requires_grad=False, quant_type="nf4", module=quantised).to(device)
    quantised.bias = layer.bias
    # Its CPU kernel for inference repacks the weights in place, after which no gradient passes through them.
    quantised.support_avx512bf16_for_cpu = False
    return quantised.eval()
