"""From logits to a candidate token for each position, and the confidence by which positions are ranked."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from etude.core.blocks import BlockPlan
from etude.core.decoding import Decoding
from etude.inference.sampling import check_finite, sample_tokens, truncate


class Proposal(NamedTuple):
    token: int
    logprob: float
    confidence: float
    entropy: float = 0.0
    """The entropy of the model's own distribution, if it is measured."""


def propose(
    logits: Tensor, uniforms: Tensor, decoding: Decoding, mask: int, stops: Sequence[int], with_entropy: bool
) -> Tensor:
    """Takes [positions, vocabulary] logits in float32, which it overwrites, and a number in [0, 1) a position.

    The proposals stay on the device, as the rows of a table for `read`. float32 holds a token's number exactly.
    """
    entropies = [_entropy(logits)] if with_entropy else []
    if decoding.suppress_stop == "forbid":
        for stop in stops:
            logits[:, stop] = -torch.inf
    probabilities = _confidence_distribution(logits, decoding)
    logits[:, mask] = -torch.inf
    tokens, logprobs, _ = sample_tokens(logits, uniforms, decoding)
    if decoding.remasking == "margin":
        best, second = probabilities.topk(2).values.unbind(-1)
        confidences = best - second
    elif decoding.remasking == "entropy":
        confidences = torch.xlogy(probabilities, probabilities).sum(-1)
    else:
        confidences = probabilities.gather(-1, tokens[:, None]).squeeze(-1)
    return torch.stack([tokens.float(), logprobs, confidences, *entropies], dim=-1)


def read(tables: Sequence[Tensor]) -> list[Proposal]:
    """Waits for the device, once for all the tables."""
    proposals = [Proposal(int(token), *rest) for token, *rest in torch.cat(list(tables)).tolist()]
    check_finite(proposal.logprob for proposal in proposals)
    return proposals


def propose_label(logits: Tensor, plan: BlockPlan, decoding: Decoding, mask: int) -> Proposal:
    """The token that opens a canvas, from the [vocabulary] logits of its first position."""
    tokens, sizes = zip(*plan.labels, strict=True)
    candidates = logits[list(tokens)]
    token = tokens[int(candidates.argmax()) if candidates.isfinite().all() else sizes.index(plan.size)]
    logits[mask] = -torch.inf
    return Proposal(token, (logits / (decoding.temperature or 1)).log_softmax(-1)[token].item(), 1.0)


def _entropy(logits: Tensor) -> Tensor:
    chances = logits.softmax(-1)
    return -(chances * (chances + 1e-9).log()).sum(-1)  # with b1's own epsilon


def _confidence_distribution(logits: Tensor, decoding: Decoding) -> Tensor:
    """What confidence is read from: the model's own distribution, or for a vendor's sampler the one it samples."""
    is_greedy = decoding.temperature == 0 or decoding.top_k == 1  # which would make every confidence 1
    if decoding.sampler == "reference" or is_greedy:
        return logits.softmax(-1)
    weights = truncate((logits / decoding.temperature).softmax(-1), decoding)
    return weights / weights.sum(-1, keepdim=True)
