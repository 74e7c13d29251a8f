"""Stopping on Ctrl-C, SIGTERM or SIGHUP at a point where the run can be saved."""

import asyncio
import os
import signal
import stat
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from etude.core.distributed import AbandonedError
from etude.core.threads import main_thread, run_blocking

Result = TypeVar("Result")


@contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` on Ctrl-C, SIGTERM and SIGHUP. Under nohup, which ignores SIGHUP, that stays ignored."""

    def receive(number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            _discard_output()
        handle(number)

    numbers = [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)]
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, receive) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _discard_output() -> None:
    """A write to a closed terminal, or to a pipe that led to it, would fail before the run could be saved."""
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)


class Interrupted(KeyboardInterrupt):
    """A signal ended the job, and what it had done is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return signal.Signals(self.args[0]).name


class Interruption:
    """The first signal abandons any rollouts under way but lets an update finish. A second one stops at once."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._signal: int | None = None
        self._work: asyncio.Future[Any] | None = None

    def run(self, job: Coroutine[Any, Any, None]) -> None:
        """Runs `job` with the signals watched. Raises `Interrupted` after one, even if the job got to its end."""
        try:
            with handling_stop_signals(self._notice):
                run_blocking(job)
        except AbandonedError:
            self._signal = self._signal or signal.SIGTERM  # it may have reached only another process
        finally:
            main_thread.admit_calls()
        if self._signal:
            raise Interrupted(self._signal)

    async def cancellable(self, work: Awaitable[Result]) -> Result:
        """Awaits `work`. A signal cancels it and raises `AbandonedError`, which `ProcessGroup` passes to every rank."""
        self._work = asyncio.ensure_future(work)
        if self._signal:
            self._work.cancel()
        try:
            result: Result = await self._work
        except asyncio.CancelledError:
            if self._signal:
                raise AbandonedError from None
            raise
        finally:
            self._work = None
        if self._signal:  # the terminal sent it to the verifiers' processes too, so their last verdicts are suspect
            raise AbandonedError
        return result

    def _notice(self, number: int) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._quiet and not self._signal:  # os.write is unbuffered, and so reentrant
            os.write(2, b"\nStopping at the next safe point. Ctrl-C again stops at once.\n")
        self._signal = number
        if work := self._work:
            work.get_loop().call_soon_threadsafe(work.cancel)
        main_thread.cancel_calls()
