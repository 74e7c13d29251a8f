"""The processes of one job. Each runs the same code on the same decisions, and does a share of the work."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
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

    @property
    def is_leader(self) -> bool:
        """The leader alone writes results and reports progress."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        return [value]

    async def gather_async(self, work: Awaitable[Value]) -> list[Value]:
        """Every process's result of `work`, by rank. The event loop stays free while the others finish."""
        try:
            outcome: Value | Exception = await work
        except _SHARED_ERRORS as error:
            outcome = error
        # On a thread of its own, since verifiers that hang can fill the shared pool.
        outcomes = await on_own_thread(lambda: self.gather(outcome)) if self.size > 1 else [outcome]
        return self._unless_failed(outcome, outcomes)

    def on_leader(self, work: Callable[[], Value]) -> Value:
        """Runs `work` in the leader alone, and returns its result in every process."""
        try:
            outcome: Any = work() if self.is_leader else None
        except _SHARED_ERRORS as error:
            outcome = error
        result: Value = self._unless_failed(outcome, self.gather(outcome))[0]
        return result

    def shard(self, items: Sequence[Value]) -> Sequence[Value]:
        """This process's part of `items`."""
        return items[self.rank :: self.size]

    def unshard(self, shards: Sequence[Sequence[Value]]) -> list[Value]:
        """Every process's `shard`, put back in the original order."""
        return [shards[index % self.size][index // self.size] for index in range(sum(map(len, shards)))]

    @staticmethod
    def _unless_failed(own: object, outcomes: Sequence[Value | Exception]) -> list[Value]:
        # All raise the same failure, so that all take the same way out. Its own process keeps the traceback.
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
            raise own if isinstance(own, Exception) and type(own) is type(failure) else failure
        return [outcome for outcome in outcomes if not isinstance(outcome, Exception)]


SINGLE_PROCESS = ProcessGroup()
