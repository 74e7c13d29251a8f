"""Blocking work that must not wait for a place in the event loop's pool of threads, nor take one up."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


async def on_own_thread(work: Callable[[], Result]) -> Result:
    """If the work hangs, it holds up neither other work nor the process's exit."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # SystemExit and StopIteration cannot cross into a coroutine
            is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome.set_exception(error if is_ordinary else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
