"""Left-to-right decoding. Finished rows leave the batch, and waiting ones take their place."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from etude.core.decoding import Decoding
from etude.core.protocols import Generation
from etude.core.records import Finish, Tokens
from etude.core.replay import Experts, Routes, Support, Supports, bitmap_bytes, compress
from etude.inference.kv_cache import KVCache, fill_gaps
from etude.inference.model_cache import ModelCache
from etude.inference.sampling import as_bitmaps, check_finite, sample_tokens, to_device
from etude.inference.scheduler import QueuedRequest
from etude.models.causal.network import CausalNetwork
from etude.models.causal.routers import as_bytes
from etude.models.renderer import TokenizerRenderer

CPU_STRIDE, ACCELERATOR_STRIDE = 1, 16
"""Passes between reads of the sampled tokens. A read waits for the device; until then, a finished row runs on."""


class Cache(Protocol):
    """The cached state of each row of the batch. Returned states are [rows, width], and predict the next token."""

    @property
    def admits(self) -> bool:
        """Whether rows can join now."""

    def add(self, prompts: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        """Appends a row per prompt, and returns their states and their tokens' experts."""

    def mark(self) -> None:
        """Records a point to roll back to, for a cache that cannot drop single tokens. No row has ended before it."""

    def save(self, row: int, length: int) -> tuple[object, int]:
        """A copy of the row that outlives this cache, or None, and how many of its first `length` tokens it holds."""

    def restore(self, saved: Sequence[Any], additions: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        """Appends saved rows, feeds each its added tokens, and returns their states and those tokens' experts."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps these rows, in this order."""

    def advance(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """Feeds each row its next token, and returns the new states and the pass's experts."""


class _Row:
    def __init__(self, queued: QueuedRequest, experts: Experts, context: int) -> None:
        self.queued = queued
        self.random = np.random.default_rng(queued.request.seed)
        self.limit = min(queued.request.decoding.max_tokens, context - len(queued.request.prompt))
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.experts = list(experts)
        self.records_supports = queued.request.records_supports
        self.supports: list[Support] = []
        self.finish: Finish | None = None


class _Samples(NamedTuple):
    """One pass's samples, still on the device."""

    tokens: Tensor
    logprobs: Tensor
    bitmaps: Tensor | None
    """Which tokens truncation kept, if any row records that."""
    experts: Tensor | None
    """The experts of the token that was fed, for the rows that were fed one: [rows, 1, routers * chosen]."""


class AutoregressiveEngine:
    """The `Engine` of causal models: continuous batching, one token for each row in a step."""

    def __init__(self, network: CausalNetwork, renderer: TokenizerRenderer, batch_size: int, version: int) -> None:
        self._network = network
        self._device = network.module.device
        self._renderer = renderer
        self._batch_size = batch_size
        self._version = version
        self._cache: Cache = KVCache(network) if network.shares_prompts else ModelCache(network)
        self._stride = CPU_STRIDE if self._device.type == "cpu" else ACCELERATOR_STRIDE
        self._rows: list[_Row] = []
        self._unread: list[_Samples] = []
        """While there are any, no row joins or leaves."""

    def step(self, waiting: deque[QueuedRequest]) -> list[tuple[QueuedRequest, Generation]]:
        states, experts = [], None
        if self._rows:
            last = (
                self._unread[-1].tokens
                if self._unread
                else to_device([row.tokens[-1] for row in self._rows], self._device)
            )
            advanced, experts = self._cache.advance(last)
            states.append(advanced)
        room = self._batch_size - len(self._rows) if self._cache.admits and not self._unread else 0
        states += self._admit([waiting.popleft() for _ in range(min(room, len(waiting)))])
        if not self._rows:
            return []
        if self._stride > 1 and not self._unread and any(row.queued.episode_cache for row in self._rows):
            self._cache.mark()
        self._unread.append(_Samples(*self._sample(self._network.logits(torch.cat(states))), experts))
        passes = len(self._unread)
        if passes < self._stride and all(len(row.tokens) + passes < row.limit for row in self._rows):
            return []
        self._read()
        return self._retire()

    def _admit(self, admitted: Sequence[QueuedRequest]) -> list[Tensor]:
        """Prefills new requests, or restores their episodes' caches. Returns the states for their first tokens."""
        new, known, saved, additions = [], [], [], []
        for queued in admitted:
            if (episode_cache := queued.episode_cache) and episode_cache.covers(queued.request.prompt, self._version):
                known.append(queued)
                saved.append(episode_cache.state)
                additions.append(queued.request.prompt[len(episode_cache.tokens) :])
            else:
                new.append(queued)
            if episode_cache:
                episode_cache.state = None
        fed = [self._cache.add([queued.request.prompt for queued in new])] if new else []
        fed += [self._cache.restore(saved, additions)] if known else []
        experts = (each for _, rows in fed for each in rows)
        self._rows += (
            _Row(queued, own, self._renderer.context) for queued, own in zip(new + known, experts, strict=True)
        )
        return [states for states, _ in fed]

    def _sample(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        alike: dict[Decoding, list[int]] = defaultdict(list)
        for index, row in enumerate(self._rows):
            alike[row.queued.request.decoding].append(index)
        uniforms = to_device([row.random.random() for row in self._rows], self._device)
        records = any(row.records_supports for row in self._rows)
        if len(alike) == 1:
            tokens, logprobs, kept = sample_tokens(logits, uniforms, *alike)
            return tokens, logprobs, as_bitmaps(kept) if records and kept is not None else None
        tokens, logprobs = torch.empty_like(uniforms, dtype=torch.long), torch.empty_like(uniforms)
        bitmaps = tokens.new_zeros(len(tokens), bitmap_bytes(logits.shape[-1]), dtype=torch.uint8) if records else None
        for decoding, indices in alike.items():
            rows = to_device(indices, self._device)
            tokens[rows], logprobs[rows], kept = sample_tokens(logits[rows], uniforms[rows], decoding)
            if bitmaps is not None and kept is not None:
                bitmaps[rows] = as_bitmaps(kept)
        return tokens, logprobs, bitmaps

    def _read(self) -> None:
        """Copies the unread samples to the host, and appends them to each row until it finishes."""
        tokens, logprobs, bitmaps, experts = zip(*self._unread, strict=True)
        self._unread = []
        routed = [each for each in experts if each is not None]
        chosen = iter(as_bytes(torch.cat(routed).flatten(0, 1)) if routed else ())
        passes = zip(experts, torch.stack(tokens).tolist(), torch.stack(logprobs).tolist(), bitmaps, strict=True)
        for fed, drawn, scores, kept in passes:
            supports = [] if kept is None else compress(kept.cpu().numpy())
            own = itertools.islice(chosen, 0 if fed is None else len(fed))
            for row, token, logprob, support, before in itertools.zip_longest(self._rows, drawn, scores, supports, own):
                if row.finish:
                    continue
                check_finite([logprob])
                row.tokens.append(token)
                row.logprobs.append(logprob)
                if row.records_supports:
                    row.supports.append(support)
                if before:
                    row.experts.append(before)
                row.finish = self._finish(row)

    def _retire(self) -> list[tuple[QueuedRequest, Generation]]:
        """Removes finished and cancelled rows from the batch, and returns the finished ones' generations."""
        finished, stays = [], []
        for index, row in enumerate(self._rows):
            stays.append(not row.finish and not row.queued.result.cancelled())
            if not row.finish:
                continue
            length = len(row.tokens)
            extras: dict[type, Any] = {Routes: Routes(tuple(row.experts))} if row.experts else {}
            if row.supports:
                extras[Supports] = Supports(tuple(row.supports))
            generation = Generation(
                tuple(row.tokens), row.logprobs, [self._version] * length, row.finish, length, extras
            )
            finished.append((row.queued, generation))
            if episode_cache := row.queued.episode_cache:
                fed = row.queued.request.prompt + generation.tokens[:-1]  # the last token was sampled but never fed
                episode_cache.state, held = self._cache.save(index, len(fed))
                episode_cache.tokens, episode_cache.version = fed[:held], self._version
        if not all(stays):
            staying = fill_gaps(stays)
            self._cache.keep(staying)
            self._rows = [self._rows[index] for index in staying]
        return finished

    def _finish(self, row: _Row) -> Finish | None:
        if row.tokens[-1] in self._renderer.stop_tokens:
            return Finish.STOP
        if len(row.tokens) < row.limit:
            return None
        return Finish.MAX_TOKENS if row.limit == row.queued.request.decoding.max_tokens else Finish.CONTEXT_FULL
