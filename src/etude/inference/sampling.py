"""Samples a token from each row of logits, with temperature, top-k, top-p and min-p."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from etude.core.decoding import TRUNCATION_KEYS, Decoding
from etude.core.errors import DivergedError
from etude.core.replay import bitmap_bytes


def sample_tokens(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor, Tensor | None]:
    """Tokens, their log-probs and, under truncation, which tokens were kept.

    It takes [rows, vocabulary] logits and one number in [0, 1) a row. Inverting the cumulative distribution needs no
    more, so each rollout can bring its own random stream. Greedy decoding reports log-probs at temperature 1.
    """
    logits = logits.float()
    if decoding.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
        return tokens.squeeze(-1), logits.log_softmax(-1).gather(-1, tokens).squeeze(-1), None
    tempered = logits if decoding.temperature == 1 else logits / decoding.temperature
    weights = truncate(tempered.softmax(-1), decoding)
    cumulative = weights.cumsum(-1)
    total = cumulative[:, -1:]
    # A point in (0, total] does not land on a token of weight 0.
    points = ((1 - uniforms[:, None]) * total).clamp(min=torch.finfo(total.dtype).tiny)
    tokens = torch.searchsorted(cumulative, points).clamp(max=logits.shape[-1] - 1)
    kept = weights > 0 if decoding.truncates else None
    if kept is not None:
        # A GPU adds in parallel, so its sums can rise by a rounding error at a token that was ruled out.
        tokens = tokens.where(kept.gather(-1, tokens), weights.argmax(-1, keepdim=True))
    return tokens.squeeze(-1), (weights.gather(-1, tokens) / total).log().squeeze(-1), kept


@functools.lru_cache(maxsize=256)
def sampling_rule(decoding: Decoding) -> Decoding:
    """The settings that shape a draw, without the others."""
    return Decoding(**{key: getattr(decoding, key) for key in ("temperature", *TRUNCATION_KEYS)})


def sample_rows(
    logits: Tensor, uniforms: Tensor, rules: Sequence[Decoding], rule_of_row: Tensor, records: bool
) -> tuple[Tensor, ...]:
    """Tokens, log-probs and, if it `records`, bitmaps of the kept tokens, for rows whose settings may differ."""
    samples: list[Tensor] = []
    for index, rule in enumerate(rules):
        tokens, logprobs, kept = sample_tokens(logits, uniforms, rule)
        own = [tokens[:, None], logprobs[:, None]]
        if records:
            own.append(as_bitmaps(torch.zeros_like(logits, dtype=torch.bool) if kept is None else kept))
        pairs = zip(own, samples, strict=False)
        samples = [new.where(rule_of_row[:, None] == index, old) for new, old in pairs] if samples else own
    return tuple(samples)


def as_bitmaps(kept: Tensor) -> Tensor:
    """`Bitmaps` of [rows, vocabulary] flags, made on their device so that an eighth as much crosses to the host."""
    rows, vocabulary = kept.shape
    flags = F.pad(kept.byte(), (0, 8 * bitmap_bytes(vocabulary) - vocabulary)).view(rows, -1, 8)
    return (flags << torch.arange(8, dtype=torch.uint8, device=kept.device)).sum(-1, dtype=torch.uint8)


def check_finite(logprobs: Iterable[float]) -> None:
    if any(map(math.isnan, logprobs)):
        raise DivergedError("The model's logits are not finite. If training led here, lower optimizer.lr.")


def truncate(weights: Tensor, decoding: Decoding) -> Tensor:
    """Sets to zero the probabilities that min-p, top-k and top-p rule out. The rest are not normalised again."""
    if decoding.min_p:
        weights = weights * (weights >= decoding.min_p * weights.amax(-1, keepdim=True))
    if not decoding.top_k and decoding.top_p == 1:
        return weights
    likeliest, tokens = weights.topk(min(decoding.top_k or weights.shape[-1], weights.shape[-1]))
    mass_before = (likeliest.cumsum(-1) - likeliest) / likeliest.sum(-1, keepdim=True)
    return torch.zeros_like(weights).scatter(-1, tokens, likeliest * (mass_before < decoding.top_p))


def to_device(values: ArrayLike, device: torch.device) -> Tensor:
    """Copies a few numbers to the device. Unlike `torch.tensor(values, device=device)`, it does not synchronise."""
    on_host = torch.tensor(values)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)
