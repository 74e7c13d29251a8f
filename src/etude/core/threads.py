"""Where blocking work runs while the event loop is at work: on a thread of its own, or on the main thread."""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from etude.core.compat import outside_event_loop, running_loop

Result = TypeVar("Result")

_DEADLINE_SIGNAL = signal.SIGVTALRM  # The work may use SIGALRM itself, as math-verify does.
_main_thread_queue = contextvars.ContextVar[SimpleQueue[Callable[[], None] | None] | None]("queue", default=None)


def run_blocking(job: Coroutine[Any, Any, Result]) -> Result:
    """`asyncio.run`, also in a notebook, whose own event loop holds the main thread."""
    if running_loop() is None:
        return asyncio.run(job)
    calls = SimpleQueue[Callable[[], None] | None]()
    context = contextvars.copy_context()
    context.run(_main_thread_queue.set, calls if _is_main_thread() else None)
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(lambda: context.run(asyncio.run, job))
        outcome.add_done_callback(lambda _: calls.put(None))
        _serve(calls)
        return outcome.result()


def start_thread(work: Callable[[], Result]) -> Future[Result]:
    """Runs `work` on a new daemon thread. If it hangs, it holds up neither other work nor the process's exit."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=contextvars.copy_context().run, args=(_settle, outcome, work), daemon=True).start()
    return outcome


async def wait_among(tasks: set[asyncio.Task[Result]], work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Runs `work` as one of `tasks`, through which others can cancel it but not the caller. Returns it once done."""
    task = asyncio.create_task(work)
    tasks.add(task)
    try:
        await asyncio.wait([task])
    finally:
        tasks.discard(task)
        task.cancel()
    return task


async def on_own_thread(work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(start_thread(work))


async def to_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """`asyncio.to_thread` with as many calls at once, for work that may hang: Ctrl-C does not wait for it."""
    async with _thread_slots():
        return await on_own_thread(functools.partial(work, *arguments))


class Worker:
    """One thread for many calls, for objects that only their own thread may use. It ends when this is collected."""

    def __init__(self) -> None:
        self._calls = SimpleQueue[Callable[[], None] | None]()
        threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    async def call(self, work: Callable[[], Result]) -> Result:
        outcome: Future[Result] = Future()
        outcome.set_running_or_notify_cancel()
        self._calls.put(functools.partial(_settle, outcome, work))
        return await asyncio.wrap_future(outcome)


def ordinarily(work: Callable[[], Result]) -> Result:
    """Calls `work`, and raises `RuntimeError` in place of the exceptions that cannot cross into a coroutine."""
    try:
        return work()
    except (SystemExit, StopIteration) as error:
        raise RuntimeError(repr(error)) from error


def _settle(outcome: Future[Result], work: Callable[[], Result]) -> None:
    try:
        outcome.set_result(ordinarily(work))
    except BaseException as error:
        outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call  # Held while waiting, it could keep alive the object whose end stops this thread.


class Slots:
    """A semaphore for an object that outlives event loops. Each loop gets one of its own."""

    def __init__(self, size: int) -> None:
        self._size, self._local = size, threading.local()

    def __call__(self) -> asyncio.Semaphore:
        if getattr(self._local, "loop", None) is not (loop := asyncio.get_running_loop()):
            self._local.loop, self._local.semaphore = loop, asyncio.Semaphore(self._size)
        semaphore: asyncio.Semaphore = self._local.semaphore
        return semaphore


_thread_slots = Slots(min(32, (os.cpu_count() or 1) + 4))


class _Stopped(BaseException):
    """Raised inside the work, where `except Exception` does not catch it."""


class _MainThread:
    """Runs a user's function as their own script would: where signals can be set, and outside any event loop."""

    def __init__(self) -> None:
        self._is_busy = self._is_cancelling = False

    async def call(self, work: Callable[[], Result], seconds: float) -> Result:
        """Raises `TimeoutError` after `seconds`. A long call into C is interrupted only when it returns."""
        outcome: Future[Result] = Future()
        run = functools.partial(self._run, work, seconds, outcome)
        if _is_main_thread():
            asyncio.get_running_loop().call_soon(run)
        elif queue := _main_thread_queue.get():
            queue.put(run)
        else:  # The program runs etude on another thread, and keeps the main one for itself.
            return await on_own_thread(functools.partial(_stopped_after, seconds, work))
        return await asyncio.wrap_future(outcome)

    def cancel_calls(self) -> None:
        """For a signal's handler: cancels the call under way, by raising inside it, and all until `admit_calls`."""
        self._is_cancelling = True
        self._interrupt()

    def admit_calls(self) -> None:
        self._is_cancelling = False

    def _run(self, work: Callable[[], Result], seconds: float, outcome: Future[Result]) -> None:
        with contextlib.suppress(InvalidStateError):  # The caller was cancelled meanwhile.
            try:
                if not (self._is_cancelling or outcome.cancelled()):
                    outcome.set_result(self._interruptibly(work, seconds))
            except _Stopped:
                if not self._is_cancelling:
                    outcome.set_exception(TimeoutError())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                outcome.cancel()

    def _interruptibly(self, work: Callable[[], Result], seconds: float) -> Result:
        with outside_event_loop(), _signalling_after(seconds, self._interrupt):
            try:
                self._is_busy = True
                return work()
            finally:
                self._is_busy = False

    def _interrupt(self, *signal_and_frame: object) -> None:
        if self._is_busy:
            raise _Stopped


main_thread = _MainThread()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _signalling_after(seconds: float, handler: Callable[..., None]) -> Iterator[None]:
    """A signal also wakes a sleep or a read. It is sent again each second, in case the work swallows what it raises."""
    done, thread = threading.Event(), threading.get_ident()

    def watch() -> None:
        wait = seconds
        while not done.wait(wait):
            signal.pthread_kill(thread, _DEADLINE_SIGNAL)
            wait = 1

    before = signal.signal(_DEADLINE_SIGNAL, handler)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        signal.signal(_DEADLINE_SIGNAL, before)


def _stopped_after(seconds: float, work: Callable[[], Result]) -> Result:
    """Away from the main thread, work can be interrupted only between two Python instructions."""
    outcome: Future[Result] = Future()
    thread = threading.Thread(target=_settle, args=(outcome, work), daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        raise TimeoutError
    return outcome.result()
