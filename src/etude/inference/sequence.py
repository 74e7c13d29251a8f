"""A request while it is being decoded."""

from collections import abc
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.decoding import Decoding
from etude.core.protocols import Generation
from etude.core.records import Finish, Tokens
from etude.core.replay import Experts, Routes, Support, Supports, compress
from etude.inference.engine import QueuedRequest
from etude.inference.kv_cache import PageTable
from etude.inference.sampling import check_finite, sampling_rule
from etude.models.renderer import TokenizerRenderer


class Sequence:
    """Its last token has not been fed yet: the next decoding pass does that, and draws the one after."""

    may_grow = True

    def __init__(self, queued: QueuedRequest, renderer: TokenizerRenderer, stride: int = 1) -> None:
        self.queued = queued
        self._stride = stride
        self.request = request = queued.request
        self.tokens = list(request.prompt)
        self.limit = min(len(request.prompt) + request.decoding.max_tokens, renderer.context)
        """The most tokens, with the prompt's."""
        self.rule = sampling_rule(request.decoding)
        self.records_supports = request.records_supports
        self.random = np.random.default_rng(request.seed)
        self.table = PageTable()
        self.experts: Experts = ()
        self.finish: Finish | None = None
        self._stops = renderer.stop_tokens
        self._logprobs: list[float] = []
        self._supports: list[Support] = []

    @property
    def past(self) -> Tokens:
        return tuple(self.tokens[:-1])

    @property
    def reach(self) -> int:
        """How many tokens it may have fed by the end of the next `stride` passes."""
        return max(len(self.tokens), min(len(self.tokens) + self._stride, self.limit) - 1)

    @property
    def is_over(self) -> bool:
        return bool(self.finish) or self.queued.result.cancelled()

    def append(self, token: int, logprob: float, support: Support) -> None:
        """Adds a drawn token, unless the sequence has ended in an earlier pass."""
        if self.finish:
            return
        check_finite([logprob])
        self.table.length = len(self.tokens)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if self.records_supports:
            self._supports.append(support)
        if token in self._stops:
            self.finish = Finish.STOP
        elif len(self.tokens) >= self.limit:
            has_all = len(self._logprobs) == self.request.decoding.max_tokens
            self.finish = Finish.MAX_TOKENS if has_all else Finish.CONTEXT_FULL

    def generation(self, version: int) -> Generation:
        assert self.finish
        extras: dict[type, Any] = {Routes: Routes(self.experts)} if self.experts else {}
        if self._supports:
            extras[Supports] = Supports(tuple(self._supports))
        length = len(self._logprobs)
        return Generation(tuple(self.tokens[-length:]), self._logprobs, [version] * length, self.finish, length, extras)


def rules_of(sequences: abc.Sequence[Sequence]) -> tuple[tuple[Decoding, ...], list[int], bool]:
    """What `sample_rows` needs: the different rules, each sequence's place among them, and whether any records."""
    places: dict[Decoding, int] = {}
    rule_of_row = [places.setdefault(sequence.rule, len(places)) for sequence in sequences]
    return tuple(places), rule_of_row, any(sequence.records_supports for sequence in sequences)


def append_samples(sequences: abc.Sequence[Sequence], samples: abc.Sequence[tuple[Tensor, ...]]) -> None:
    """Waits for the device, and gives each sequence what `sample_rows` drew for it in one pass after another."""
    tokens, logprobs, *bitmaps = (torch.stack(parts, dim=1).cpu().numpy() for parts in zip(*samples, strict=True))
    for row, (sequence, drawn, scores) in enumerate(zip(sequences, tokens.tolist(), logprobs.tolist(), strict=False)):
        supports = compress(bitmaps[0][row]) if sequence.records_supports else [b""] * len(drawn)
        for [token], [logprob], support in zip(drawn, scores, supports, strict=True):
            sequence.append(token, logprob, support)
