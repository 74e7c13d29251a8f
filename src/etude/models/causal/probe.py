"""Tiny computations that tell, when a model is loaded, whether a fast path gives that model's own results."""

import torch
from torch import Tensor

from etude.core.records import Tokens

BFLOAT16_NOISE = 0.15
FLOAT32_NOISE = 1e-3


def probe_tokens(vocabulary: int) -> Tokens:
    """Sixteen ordinary tokens. Control tokens lie at the ends of a vocabulary, and magnify rounding."""
    return tuple(vocabulary * place // 64 for place in range(8, 24))


def agree(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two computations of the same [tokens, width] differ only by rounding."""
    if first.shape != second.shape:
        return False
    errors = (first.float() - second.float()).norm(dim=-1) / second.float().norm(dim=-1).clamp(min=1e-12)
    # In bfloat16 a trained model turns rounding into a large error at the odd token.
    return bool(errors.max() <= FLOAT32_NOISE if dtype is torch.float32 else errors.median() <= BFLOAT16_NOISE)
