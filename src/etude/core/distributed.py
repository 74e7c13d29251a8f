"""The processes of one job. Each runs the same code on the same decisions, and does a share of the work."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from etude.core.errors import EtudeError
from etude.core.threads import on_own_thread

Value = TypeVar("Value")


class AbandonedError(Exception):
    """Work was given up because the job was told to stop."""


_SHARED_ERRORS = (EtudeError, OSError, AbandonedError)


@dataclass(frozen=True)
class ProcessGroup:
    """By default, one process. Every process must call these methods in the same order.

    An error that the user can mend is raised in every process, so that they save and exit together. Any other error
    ends only its own process, and the others fail at their next exchange.
    """

    rank: int = 0
    size: int = 1
    backend: Any = field(default=None, repr=False)
    """torch's process group, on gloo, so that waiting for records holds up no accelerator."""

    @property
    def is_leader(self) -> bool:
        """The leader alone writes results and reports progress."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        return [value]

    def collect(self, value: Value) -> list[Value]:
        """In the leader, every process's value, by rank. The others get none."""
        return [value]

    def broadcast(self, value: Value) -> Value:
        """The leader's value."""
        return value

    def scatter(self, values: Sequence[Value]) -> Value:
        """This process's own of the leader's values, which are by rank."""
        return values[0]

    def duplicate(self) -> "ProcessGroup":
        """The same processes on connections of their own, for another thread to use."""
        return self

    async def aside(self, exchange: Callable[[], Value]) -> Value:
        """Makes exchanges while the event loop stays free."""
        # On a thread of its own, since verifiers that hang can fill the shared pool.
        return await on_own_thread(exchange) if self.size > 1 else exchange()

    async def together(self, work: Awaitable[Value]) -> Value:
        """This process's result of `work`, once every process has finished its own."""
        try:
            outcome: Value | Exception = await work
        except _SHARED_ERRORS as error:
            outcome = error
        return await self.aside(lambda: self._unless_any_failed(outcome))

    async def gather_async(self, work: Awaitable[Value]) -> list[Value]:
        """Every process's result of `work`, by rank."""
        own = await self.together(work)
        return await self.aside(lambda: self.gather(own))

    def everywhere(self, work: Callable[[], Value]) -> Value:
        """`together`, for blocking work."""
        try:
            outcome: Value | Exception = work()
        except _SHARED_ERRORS as error:
            outcome = error
        return self._unless_any_failed(outcome)

    def on_leader(self, work: Callable[[], Value]) -> Value:
        """Runs `work` in the leader alone, and returns its result in every process."""
        result: Any = self.everywhere(work if self.is_leader else lambda: None)
        shared: Value = self.broadcast(result)
        return shared

    def shard(self, items: Sequence[Value]) -> Sequence[Value]:
        """This process's part of `items`."""
        return items[self.rank :: self.size]

    def unshard(self, shards: Sequence[Sequence[Value]]) -> list[Value]:
        """Every process's `shard`, put back in the original order."""
        return [shards[index % self.size][index // self.size] for index in range(sum(map(len, shards)))]

    def _unless_any_failed(self, own: Value | Exception) -> Value:
        # All raise the same failure, so that all take the same way out. Its own process keeps the traceback.
        failures = self.gather(own if isinstance(own, Exception) else None)
        if failure := next((each for each in failures if each is not None), None):
            raise own if isinstance(own, Exception) and type(own) is type(failure) else failure
        assert not isinstance(own, Exception)
        return own


SINGLE_PROCESS = ProcessGroup()
