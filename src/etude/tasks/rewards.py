"""Calls a user's reward function, written for etude or for TRL, and reads what it returns."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import io
import math
import os
import resource
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from etude.core.errors import EtudeError
from etude.core.records import Prompt, Row, Tokens, Verdict
from etude.core.references import load_object
from etude.sandbox.workers import LimitError, WorkerError, Workers

Reward = Callable[..., Any]

_load_once = functools.cache(load_object)
_starting_loop = threading.Lock()


class TimedReward:
    """A reward function under a deadline. However it fails, the result is a broken verdict.

    One that is named runs in worker processes, which can be killed. A Python object may not survive being sent to
    one, so it runs in a thread, which can only be interrupted between two Python instructions.
    """

    def __init__(self, reward: str | Reward, seconds: float) -> None:
        self.reward, self.seconds = reward, seconds
        size = min(os.cpu_count() or 1, 8)
        self._workers = Workers(f"{__name__}:serve", size=size, seconds=seconds, memory=resource.RLIM_INFINITY)
        weakref.finalize(self, self._workers.close)

    def check(self) -> None:
        function = load_object(self.reward) if isinstance(self.reward, str) else self.reward
        name = self.reward if isinstance(self.reward, str) else getattr(function, "__name__", "the function")
        if not callable(function):
            raise EtudeError(f"task.verifier: {name} is not a function.")
        signature = inspect.signature(function)
        if not _is_for_trl(signature):
            try:
                signature.bind("completion", "row")
            except TypeError:
                raise EtudeError(
                    f"task.verifier: {name} takes {signature}. "
                    "It must take (completion, row), or (completions, **columns) as in TRL."
                ) from None

    def __call__(self, completion: str, row: Row, prompt: Prompt, tokens: Tokens, correct_at: float) -> Verdict:
        arguments = completion, row, prompt, tokens, correct_at
        try:
            if not isinstance(self.reward, str):
                return _in_thread(functools.partial(_guarded, self.reward, *arguments), self.seconds)
            reply: tuple[Verdict, str] = self._workers(self.reward, self.seconds, *arguments)
        except LimitError:
            return Verdict.broken(f"The verifier took more than {self.seconds:g} s. Mend it, or raise task.timeout.")
        except WorkerError as error:
            return Verdict.broken(f"The verifier's process failed: {error}.")
        verdict, printed = reply
        sys.stderr.write(printed)
        return verdict


def serve(reference: str, seconds: float, *arguments: Any) -> tuple[Verdict, str]:
    """Runs in a worker. Returns the verdict and what the function printed."""
    # The pool counts only CPU time. Its signal also ends a function that waits for ever.
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGPROF))
    timer.start()
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
            return _guarded(_load_once(reference), *arguments), printed.getvalue()
    finally:
        timer.cancel()


def _in_thread(work: Callable[[], Verdict], seconds: float) -> Verdict:
    verdicts: list[Verdict] = []
    thread = threading.Thread(target=lambda: verdicts.append(work()), daemon=True)
    thread.start()
    thread.join(seconds)
    if not verdicts:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        raise LimitError
    return verdicts[0]


def _guarded(reward: Reward, *arguments: Any) -> Verdict:
    try:
        return _call(reward, *arguments)
    except EtudeError as error:
        return Verdict.broken(str(error))
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename == __file__ else f" ({frame.filename}, line {frame.lineno})"
        return Verdict.broken(f"{type(error).__name__}: {error}{place}")


def _call(reward: Reward, completion: str, row: Row, prompt: Prompt, tokens: Tokens, correct_at: float) -> Verdict:
    signature = inspect.signature(reward)
    if not _is_for_trl(signature):
        return _verdict(_settled(reward(completion, row)), correct_at)
    metrics: dict[str, float] = {}
    arguments = {column: [value] for column, value in row.items()} | {
        "prompts": [prompt],
        "completions": [completion if isinstance(prompt, str) else [{"role": "assistant", "content": completion}]],
        "completion_ids": [list(tokens)],
        "trainer_state": None,
        "log_metric": lambda name, value: metrics.update({name: float(value)}),
        "log_extra": lambda column, values: None,
    }
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in signature.parameters}
    rewards = _settled(reward(**arguments))
    if not isinstance(rewards, Collection) or len(rewards) != 1:
        raise EtudeError(f"The verifier returned {rewards!r:.80} for one completion. It must return a list of one.")
    verdict = _verdict(next(iter(rewards)), correct_at)
    return replace(verdict, metrics={**metrics, **verdict.metrics})


def _is_for_trl(signature: inspect.Signature) -> bool:
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    return bool({"completions", "completion_ids"} & signature.parameters.keys()) or (
        inspect.Parameter.VAR_KEYWORD in kinds and (len(kinds) == 1 or "prompts" in signature.parameters)
    )


def _settled(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with _starting_loop:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(result, loop).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since an async client that a function keeps is tied to the loop of its first use."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _verdict(result: Any, correct_at: float) -> Verdict:
    if isinstance(result, Verdict):
        metrics = {name: _finite(value) for name, value in result.metrics.items()}
        return Verdict(bool(result.correct), _finite(result.score), metrics, result.error)
    result = result.item() if hasattr(result, "item") else result  # numpy's and torch's scalars
    if isinstance(result, bool):
        return Verdict.of(result)
    score = _finite(result)
    return Verdict(score >= correct_at, score)


def _finite(value: Any) -> float:
    if not (hasattr(value, "__float__") and math.isfinite(value)):
        raise EtudeError(f"The verifier returned {value!r:.80}. It must return a bool, a finite number or a Verdict.")
    return float(value)
