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
class EpisodeCache:
    """An episode's keys and values, kept between its turns so that its history is not computed again."""

    tokens: Tokens = ()
    state: object = None
    version: int = 0
    """The version of the weights that computed `state`."""

    def covers(self, prompt: Tokens, version: int) -> bool:
        """Whether it holds a proper prefix of `prompt`, computed under this version of the weights."""
        known = len(self.tokens)
        return self.state is not None and self.version == version and prompt[:-1][:known] == self.tokens


@dataclass(frozen=True, slots=True)
class QueuedRequest:
    """A request in the scheduler, with the future that its caller awaits."""

    request: Request
    result: asyncio.Future[Generation]
    episode_cache: EpisodeCache | None = None


class Engine(Protocol):
    """Decodes a changing batch of requests under one version of the weights."""

    def step(self, waiting: deque[QueuedRequest]) -> Iterable[tuple[QueuedRequest, Generation]]:
        """Admits as many waiting requests as fit, runs one forward pass, and returns those that finished."""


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
        self._waiting: deque[QueuedRequest] = deque()
        self._open: set[asyncio.Future[Generation]] = set()
        self._driver: asyncio.Task[None] | None = None
        self._episode_caches = defaultdict[int, EpisodeCache](EpisodeCache)

    async def sample(self, request: Request) -> Generation:
        episode_cache = None if request.episode is None else self._episode_caches[request.episode]
        queued = QueuedRequest(request, asyncio.get_running_loop().create_future(), episode_cache)
        self._waiting.append(queued)
        self._open.add(queued.result)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await queued.result
        finally:
            self._open.discard(queued.result)

    def forget(self, episode: int) -> None:
        self._episode_caches.pop(episode, None)

    async def refresh(self, version: int) -> None:
        """Loads the new weights once the running requests have finished, so that no cache outlives its weights."""
        self._admits = False
        try:
            while begun := self._open - {queued.result for queued in self._waiting}:
                await asyncio.wait(begun)
                self._open -= begun
        finally:
            self._admits = True
        if self._driver:
            self._driver.cancel()  # and with it, the old weights' cache
            self._driver = None
        self._episode_caches.clear()
        self._snapshot.refresh()
        self._version = version
        if self._open:
            self._driver = asyncio.create_task(self._drive())

    async def aclose(self) -> None:
        self._episode_caches.clear()

    async def _drive(self) -> None:
        engine = self._start_engine(self._version)
        try:
            while self._open:
                with torch.inference_mode():
                    for queued, generation in engine.step(self._waiting if self._admits else deque()):
                        if not queued.result.done():
                            queued.result.set_result(generation)
                await asyncio.sleep(0)
        except Exception as error:
            for result in self._open:
                if not result.done():
                    result.set_exception(error)
        self._waiting.clear()
