"""The in-process sampler: callers await one request each, and an engine decodes them together."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from etude.core.protocols import Generation, Request
from etude.core.records import Tokens
from etude.models.policy import Snapshot


@dataclass(slots=True)
class Memory:
    """What an engine computed of an episode, kept while its tools run."""

    tokens: Tokens = ()
    state: object = None
    version: int = 0
    """Of the weights that computed it."""

    def serves(self, prompt: Tokens, version: int) -> bool:
        known = len(self.tokens)
        return self.state is not None and self.version == version and prompt[:-1][:known] == self.tokens


@dataclass(frozen=True, slots=True)
class Job:
    request: Request
    result: asyncio.Future[Generation]
    memory: Memory | None = None


class Engine(Protocol):
    """Decodes a changing batch of jobs under one version of the weights."""

    def step(self, waiting: deque[Job]) -> Iterable[tuple[Job, Generation]]:
        """Takes as many waiting jobs as fit, advances the batch by one pass, and returns those that finished."""


class Scheduler:
    """A `Sampler` that runs its engine on the event loop, one pass at a time.

    Requests made together enter in the order in which they were made, so batches, and with them the rounding of
    every product, repeat exactly from run to run. Verifiers overlap with it from their own threads.
    """

    def __init__(self, snapshot: Snapshot, start_engine: Callable[[int], Engine]) -> None:
        self._snapshot = snapshot
        self._start_engine = start_engine
        self._version = 0
        self._admits = True
        self._waiting: deque[Job] = deque()
        self._open: set[asyncio.Future[Generation]] = set()
        self._driver: asyncio.Task[None] | None = None
        self._memories = defaultdict[int, Memory](Memory)

    async def sample(self, request: Request) -> Generation:
        memory = None if request.episode is None else self._memories[request.episode]
        job = Job(request, asyncio.get_running_loop().create_future(), memory)
        self._waiting.append(job)
        self._open.add(job.result)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await job.result
        finally:
            self._open.discard(job.result)

    def forget(self, episode: int) -> None:
        self._memories.pop(episode, None)

    async def refresh(self, version: int) -> None:
        """Requests that have begun are finished first, so that no cache outlives its weights. The rest wait."""
        self._admits = False
        try:
            while begun := self._open - {job.result for job in self._waiting}:
                await asyncio.wait(begun)
                self._open -= begun
        finally:
            self._admits = True
        if self._driver:
            self._driver.cancel()  # and with it, the old weights' cache
            self._driver = None
        self._memories.clear()
        self._snapshot.refresh()
        self._version = version
        if self._open:
            self._driver = asyncio.create_task(self._drive())

    async def aclose(self) -> None:
        self._memories.clear()

    async def _drive(self) -> None:
        engine = self._start_engine(self._version)
        try:
            while self._open:
                with torch.inference_mode():
                    for job, generation in engine.step(self._waiting if self._admits else deque()):
                        if not job.result.done():
                            job.result.set_result(generation)
                await asyncio.sleep(0)
        except Exception as error:
            for result in self._open:
                if not result.done():
                    result.set_exception(error)
        self._waiting.clear()
