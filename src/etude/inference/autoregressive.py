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
from etude.inference.draw import as_bitmaps, check_finite, draw, send
from etude.inference.kv_cache import KVCache, fill_gaps
from etude.inference.model_cache import ModelCache
from etude.inference.scheduler import Job
from etude.models.causal.network import CausalNetwork
from etude.models.causal.routers import as_bytes
from etude.models.renderer import TokenizerRenderer

CPU_STRIDE, ACCELERATOR_STRIDE = 1, 16
"""Passes between two looks at what was drawn. A look waits for the device; until it comes, a finished row runs on."""


class Cache(Protocol):
    """What the model remembers of each row. States are [rows, width], and predict each row's next token."""

    @property
    def admits(self) -> bool:
        """Whether rows can join now."""

    def add(self, prompts: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        """Appends a row per prompt, and returns their states and their tokens' experts."""

    def mark(self) -> None:
        """Notes a point that no row's end lies before, for a cache that cannot be wound back token by token."""

    def park(self, row: int, length: int) -> tuple[object, int]:
        """A copy of the row that outlives this cache, or None, and how many of its first `length` tokens it holds."""

    def resume(self, parked: Sequence[Any], additions: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        """Appends parked rows, feeds each its addition, and returns their states and the additions' experts."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps these rows, in this order."""

    def advance(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """Feeds each row its next token, and returns the new states and the pass's experts."""


class _Row:
    def __init__(self, job: Job, experts: Experts, context: int) -> None:
        self.job = job
        self.random = np.random.default_rng(job.request.seed)
        self.limit = min(job.request.decoding.max_tokens, context - len(job.request.prompt))
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.experts = list(experts)
        self.records_supports = job.request.records_supports
        self.supports: list[Support] = []
        self.finish: Finish | None = None


class _Drawn(NamedTuple):
    """One pass's results, still on the device."""

    tokens: Tensor
    logprobs: Tensor
    bitmaps: Tensor | None
    """Of the tokens that truncation kept, if any row records them."""
    experts: Tensor | None
    """Of the tokens before, for the rows that had one: [rows, 1, routers * chosen]."""


class AutoregressiveEngine:
    def __init__(self, network: CausalNetwork, renderer: TokenizerRenderer, batch_size: int, version: int) -> None:
        self._network = network
        self._device = network.module.device
        self._renderer = renderer
        self._batch_size = batch_size
        self._version = version
        self._cache: Cache = KVCache(network) if network.shares_prompts else ModelCache(network)
        self._stride = CPU_STRIDE if self._device.type == "cpu" else ACCELERATOR_STRIDE
        self._rows: list[_Row] = []
        self._unread: list[_Drawn] = []
        """While there are any, no row joins or leaves."""

    def step(self, waiting: deque[Job]) -> list[tuple[Job, Generation]]:
        states, experts = [], None
        if self._rows:
            last = (
                self._unread[-1].tokens if self._unread else send([row.tokens[-1] for row in self._rows], self._device)
            )
            advanced, experts = self._cache.advance(last)
            states.append(advanced)
        room = self._batch_size - len(self._rows) if self._cache.admits and not self._unread else 0
        states += self._admit([waiting.popleft() for _ in range(min(room, len(waiting)))])
        if not self._rows:
            return []
        if self._stride > 1 and not self._unread and any(row.job.memory for row in self._rows):
            self._cache.mark()
        self._unread.append(_Drawn(*self._draw(self._network.logits(torch.cat(states))), experts))
        passes = len(self._unread)
        if passes < self._stride and all(len(row.tokens) + passes < row.limit for row in self._rows):
            return []
        self._read()
        return self._retire()

    def _admit(self, jobs: Sequence[Job]) -> list[Tensor]:
        new, known, parked, additions = [], [], [], []
        for job in jobs:
            if (memory := job.memory) and memory.serves(job.request.prompt, self._version):
                known.append(job)
                parked.append(memory.state)
                additions.append(job.request.prompt[len(memory.tokens) :])
            else:
                new.append(job)
            if memory:
                memory.state = None
        fed = [self._cache.add([job.request.prompt for job in new])] if new else []
        fed += [self._cache.resume(parked, additions)] if known else []
        experts = (each for _, rows in fed for each in rows)
        self._rows += (_Row(job, own, self._renderer.context) for job, own in zip(new + known, experts, strict=True))
        return [states for states, _ in fed]

    def _draw(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        alike: dict[Decoding, list[int]] = defaultdict(list)
        for index, row in enumerate(self._rows):
            alike[row.job.request.decoding].append(index)
        uniforms = send([row.random.random() for row in self._rows], self._device)
        records = any(row.records_supports for row in self._rows)
        if len(alike) == 1:
            tokens, logprobs, kept = draw(logits, uniforms, *alike)
            return tokens, logprobs, as_bitmaps(kept) if records and kept is not None else None
        tokens, logprobs = torch.empty_like(uniforms, dtype=torch.long), torch.empty_like(uniforms)
        bitmaps = tokens.new_zeros(len(tokens), bitmap_bytes(logits.shape[-1]), dtype=torch.uint8) if records else None
        for decoding, indices in alike.items():
            rows = send(indices, self._device)
            tokens[rows], logprobs[rows], kept = draw(logits[rows], uniforms[rows], decoding)
            if bitmaps is not None and kept is not None:
                bitmaps[rows] = as_bitmaps(kept)
        return tokens, logprobs, bitmaps

    def _read(self) -> None:
        """Hands each row what was drawn for it, up to its end."""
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

    def _retire(self) -> list[tuple[Job, Generation]]:
        finished, stays = [], []
        for index, row in enumerate(self._rows):
            stays.append(not row.finish and not row.job.result.cancelled())
            if not row.finish:
                continue
            length = len(row.tokens)
            extras: dict[type, Any] = {Routes: Routes(tuple(row.experts))} if row.experts else {}
            if row.supports:
                extras[Supports] = Supports(tuple(row.supports))
            generation = Generation(
                tuple(row.tokens), row.logprobs, [self._version] * length, row.finish, length, extras
            )
            finished.append((row.job, generation))
            if memory := row.job.memory:
                fed = row.job.request.prompt + generation.tokens[:-1]  # the last was only drawn
                memory.state, held = self._cache.park(index, len(fed))
                memory.tokens, memory.version = fed[:held], self._version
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
        return Finish.MAX_TOKENS if row.limit == row.job.request.decoding.max_tokens else Finish.CONTEXT_FULL
