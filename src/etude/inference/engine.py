"""The in-process sampler: callers await one request each, and an engine decodes them together."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from etude.core.errors import EtudeError
from etude.core.protocols import Generation, Request
from etude.models.hardware import is_out_of_memory
from etude.models.policy import Snapshot


@dataclass(frozen=True, slots=True)
class QueuedRequest:
    """A request, with the future that its caller awaits."""

    request: Request
    result: asyncio.Future[Generation]


class Engine(Protocol):
    """Decodes a changing batch of requests under one version of the weights."""

    def step(self, waiting: deque[QueuedRequest]) -> Iterable[tuple[QueuedRequest, Generation]]:
        """Admits as many waiting requests as fit, runs one or a few passes, and returns those that finished."""

    def forget(self, episode: int) -> None:
        """Drops whatever it kept for an episode's next request."""

    def release(self) -> None:
        """Gives its memory back. It is not used again."""


class LocalSampler:
    """A `Sampler` that runs its engine on the event loop, a step at a time.

    Requests made together enter in the order in which they were made, so batches, and with them the rounding of
    every product, repeat exactly from run to run. Verifiers overlap with it from their own threads. Once no request or
    episode is open, as when a synchronous learner works, the engine's memory is given back.
    """

    def __init__(self, snapshot: Snapshot, start_engine: Callable[[int], Engine]) -> None:
        self._snapshot = snapshot
        self._start_engine = start_engine
        self._engine: Engine | None = None
        self._version = 0
        self._admits = True
        self._waiting: deque[QueuedRequest] = deque()
        self._open: set[asyncio.Future[Generation]] = set()
        self._episodes: set[int] = set()
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Generation:
        queued = QueuedRequest(request, asyncio.get_running_loop().create_future())
        self._waiting.append(queued)
        self._open.add(queued.result)
        if request.episode is not None:
            self._episodes.add(request.episode)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await queued.result
        finally:
            self._open.discard(queued.result)
            self._stop_if_idle()

    def forget(self, episode: int) -> None:
        self._episodes.discard(episode)
        if self._engine:
            self._engine.forget(episode)
        self._stop_if_idle()

    async def refresh(self, version: int) -> None:
        """Loads the new weights once the running requests have finished, so that no cache outlives its weights."""
        self._admits = False
        try:
            while begun := self._open - {queued.result for queued in self._waiting}:
                await asyncio.wait(begun)
                self._open -= begun
        finally:
            self._admits = True
        self._stop_engine()
        self._snapshot.refresh()
        self._version = version

    async def release(self) -> None:
        """Frees the sampler's own weights as well, until the next `refresh`. No request may be open."""
        self._stop_engine()
        self._snapshot.release()

    async def aclose(self) -> None:
        self._episodes.clear()
        self._stop_if_idle()

    async def _drive(self) -> None:
        try:
            while self._open:
                with torch.inference_mode():
                    self._engine = self._engine or self._start_engine(self._version)
                    for queued, generation in self._engine.step(self._waiting if self._admits else deque()):
                        if not queued.result.done():
                            queued.result.set_result(generation)
                await asyncio.sleep(0)
        except Exception as error:
            for result in self._open:
                if not result.done():
                    result.set_exception(_explained(error))
            self._stop_engine()
        self._waiting.clear()

    def _stop_if_idle(self) -> None:
        if not self._open and not self._episodes:
            self._stop_engine()

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.release()
        self._engine = None


def _explained(error: Exception) -> Exception:
    """As an `EtudeError`, running out of memory stops every process at the same place, and the run is saved."""
    if not is_out_of_memory(error):
        return error
    return EtudeError("The device ran out of memory in sampling. Lower sampler_batch, and the same command resumes.")
