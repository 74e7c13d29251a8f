"""Decides which episodes are open, and when each may speak."""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from etude.core.environment import Limits


class Floor:
    """Shared by the episodes that have the same limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tickets = itertools.count()
        self._unfinished = 0
        self._ready: dict[int, asyncio.Event] = {}

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Holds one of the `at_once` places. It gives what to await before each reply."""
        if not self._unfinished:
            self._places = asyncio.Semaphore(self._limits.at_once)  # anew, since the event loop may be another
        ticket = next(self._tickets)
        self._unfinished += 1
        try:
            async with self._places:
                yield functools.partial(self._await_round, ticket)
        finally:
            self._unfinished -= 1
            self._ready.pop(ticket, None)
            self._start_round_if_full()

    async def _await_round(self, ticket: int) -> None:
        if self._limits.lockstep:
            started = self._ready[ticket] = asyncio.Event()
            asyncio.get_running_loop().call_soon(self._start_round_if_full)  # by then, the others have been counted
            await started.wait()

    def _start_round_if_full(self) -> None:
        if len(self._ready) >= min(self._unfinished, self._limits.at_once):
            for ticket in sorted(self._ready):
                self._ready.pop(ticket).set()
