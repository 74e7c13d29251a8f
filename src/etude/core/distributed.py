"""The processes of one job. Each runs the same code on the same decisions, and does a share of the work."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from etude.core.errors import EtudeError
from etude.core.threads import on_own_thread

Value = TypeVar("Value")


class AbandonedError(Exception):
    """Work was given up because the job was told to stop."""


@dataclass(frozen=True)
class ProcessGroup:
    """By default, one process. Every process must call these methods in the same order.

    A failure that the user can mend is raised in all of them, so that they can save and leave together. Any other ends
    its own process, and the others' next exchange with it.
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

    def each(self, work: Callable[[], Value]) -> list[Value]:
        """What `work` gives in every process."""
        try:
            outcome: Value | Exception = work()
        except _SHARED as error:
            outcome = error
        return self._unless_failed(outcome, self.gather(outcome))

    def lead(self, work: Callable[[], Value]) -> Value:
        """Does `work` in the leader, while the others wait for its result."""
        nothing: Any = None
        return self.each(work if self.is_leader else lambda: nothing)[0]

    async def join(self, work: Awaitable[Value]) -> list[Value]:
        """`each` for work on the event loop, which stays free while the other processes finish theirs."""
        try:
            outcome: Value | Exception = await work
        except _SHARED as error:
            outcome = error
        # Verifiers that hang can fill the shared pool of threads.
        outcomes = await on_own_thread(lambda: self.gather(outcome)) if self.size > 1 else [outcome]
        return self._unless_failed(outcome, outcomes)

    def share(self, items: Sequence[Value]) -> Sequence[Value]:
        """This process's part of `items`."""
        return items[self.rank :: self.size]

    def reunite(self, shares: Sequence[Sequence[Value]]) -> list[Value]:
        """The inverse of `share`."""
        return [shares[place % self.size][place // self.size] for place in range(sum(map(len, shares)))]

    @staticmethod
    def _unless_failed(own: object, outcomes: Sequence[Value | Exception]) -> list[Value]:
        # All raise the same failure, so that all take the same way out. Its own process keeps the traceback.
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
            raise own if isinstance(own, Exception) and type(own) is type(failure) else failure
        return [outcome for outcome in outcomes if not isinstance(outcome, Exception)]


SINGLE_PROCESS = ProcessGroup()

_SHARED = (EtudeError, OSError, AbandonedError)
