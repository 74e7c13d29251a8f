"""How many episodes are open at once, and whether they wait for each other between turns."""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from etude.core.environment import Limits

Barrier = Callable[[], Awaitable[None]]
"""Awaited before each reply. It returns when every open episode is ready for one."""


class EpisodeSlots:
    """A semaphore for the episodes that have the same limits and, under `lockstep`, a barrier between their turns."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._semaphore = asyncio.Semaphore(limits.at_once)
        self._arrivals = itertools.count()
        self._unfinished = 0
        """The episodes that are open or queued."""
        self._waiting: dict[int, asyncio.Event] = {}
        """Those at the barrier, by order of arrival. They are released in that order, so that batches repeat."""

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[Barrier | None]:
        arrival = next(self._arrivals)
        self._unfinished += 1
        try:
            async with self._semaphore:
                yield functools.partial(self._wait, arrival) if self._limits.lockstep else None
        finally:
            self._unfinished -= 1
            self._waiting.pop(arrival, None)
            self._release_if_all_wait()

    async def _wait(self, arrival: int) -> None:
        released = self._waiting[arrival] = asyncio.Event()
        asyncio.get_running_loop().call_soon(self._release_if_all_wait)  # by then, the others have been counted
        await released.wait()

    def _release_if_all_wait(self) -> None:
        if len(self._waiting) >= min(self._unfinished, self._limits.at_once):
            for arrival in sorted(self._waiting):
                self._waiting.pop(arrival).set()
