"""Left-to-right decoding. Finished rows leave the batch at once, and waiting ones take their place."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from etude.core.decoding import Decoding
from etude.core.errors import DivergedError
from etude.core.protocols import Generation
from etude.core.records import Finish, Tokens
from etude.models.causal.network import CausalNetwork
from etude.models.codec import TokenizerCodec
from etude.sampling.batcher import Job
from etude.sampling.draw import draw
from etude.sampling.model_cache import ModelCache
from etude.sampling.shared_cache import SharedCache
from etude.sampling.shelf import fill_gaps


class Cache(Protocol):
    """What the model remembers of each row. States are [rows, width], and predict each row's next token."""

    @property
    def admits(self) -> bool:
        """Whether rows can join now."""

    def add(self, prompts: Sequence[Tokens]) -> Tensor:
        """Appends a row per prompt, and returns their states."""

    def park(self, row: int) -> object:
        """A copy of what the row has been fed, which outlives this cache. None if the architecture allows none."""

    def resume(self, parked: Sequence[Any], additions: Sequence[Tokens]) -> Tensor:
        """Appends parked rows, feeds each its addition, and returns their states."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps these rows, in this order."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Feeds each row its next token, and returns the new states."""


class _Row:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.random = np.random.default_rng(job.request.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []


class AutoregressiveEngine:
    def __init__(self, network: CausalNetwork, codec: TokenizerCodec, batch_size: int, version: int) -> None:
        self._network = network
        self._codec = codec
        self._batch_size = batch_size
        self._version = version
        self._cache: Cache = SharedCache(network) if network.shares_prompts else ModelCache(network)
        self._rows: list[_Row] = []

    def step(self, waiting: deque[Job]) -> list[tuple[Job, Generation]]:
        states = []
        if self._rows:
            last_tokens = torch.tensor([row.tokens[-1] for row in self._rows], device=self._network.module.device)
            states.append(self._cache.advance(last_tokens))
        room = self._batch_size - len(self._rows) if self._cache.admits else 0
        states += self._admit([waiting.popleft() for _ in range(min(room, len(waiting)))])
        if not self._rows:
            return []
        self._extend(self._network.logits(torch.cat(states)))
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
        self._rows += map(_Row, new + known)
        states = [self._cache.add([job.request.prompt for job in new])] if new else []
        return [*states, self._cache.resume(parked, additions)] if known else states

    def _extend(self, logits: Tensor) -> None:
        alike: dict[Decoding, list[int]] = defaultdict(list)
        for index, row in enumerate(self._rows):
            alike[row.job.request.decoding].append(index)
        for decoding, indices in alike.items():
            rows = [self._rows[index] for index in indices]
            uniforms = torch.tensor([row.random.random() for row in rows], device=logits.device)
            tokens, logprobs = draw(logits if len(alike) == 1 else logits[indices], uniforms, decoding)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                if math.isnan(logprob):
                    raise DivergedError("The model's logits are not finite. If training led here, lower optimizer.lr.")
                row.tokens.append(token)
                row.logprobs.append(logprob)

    def _retire(self) -> list[tuple[Job, Generation]]:
        finished, stays = [], []
        for index, row in enumerate(self._rows):
            finish, length = self._finish(row), len(row.tokens)
            stays.append(not finish and not row.job.result.cancelled())
            if not finish:
                continue
            generation = Generation(tuple(row.tokens), row.logprobs, [self._version] * length, finish, passes=length)
            finished.append((row.job, generation))
            if memory := row.job.memory:
                memory.tokens = row.job.request.prompt + generation.tokens[:-1]  # the last was drawn, but not fed
                memory.state, memory.version = self._cache.park(index), self._version
        if not all(stays):
            staying = fill_gaps(stays)
            self._cache.keep(staying)
            self._rows = [self._rows[index] for index in staying]
        return finished

    def _finish(self, row: _Row) -> Finish | None:
        request = row.job.request
        if row.tokens[-1] in self._codec.stop_tokens:
            return Finish.STOP
        if len(row.tokens) >= request.decoding.max_tokens:
            return Finish.MAX_TOKENS
        if len(request.prompt) + len(row.tokens) >= self._codec.context:
            return Finish.CONTEXT_FULL
        return None
