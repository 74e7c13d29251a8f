"""A pool of processes that call one trusted function on untrusted input, and are killed when it costs too much.

A worker is a fresh interpreter that imports only the function's module. It has a session of its own, out of reach of
a terminal's Ctrl-C, and ends with everything it started when its owner does, however that happens.
"""

import atexit
import contextlib
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any

START_SECONDS = 120.0
STALL_FACTOR = 20
"""A call that waits this many times its CPU allowance was held up by the machine, and not by its input."""


class LimitError(Exception):
    """The input cost more time or memory than a call may use."""


class WorkerError(Exception):
    """A worker could not start, died or stalled, or its function raised."""


class Workers:
    """Calls `module:function` in up to `size` processes, started on demand. Any thread may call it."""

    def __init__(self, function: str, *, size: int, seconds: float, memory: int) -> None:
        """`seconds` is CPU time a call, so that a busy machine changes no result. `memory` is bytes a worker."""
        self.function, self.size, self.seconds, self.memory = function, size, seconds, memory
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.close)

    def __call__(self, *arguments: Any) -> Any:
        with self._slots:
            worker = self._idle_worker() or _Worker(self.function, self.seconds, self.memory)
            try:
                result = worker.call(arguments)
            except BaseException:
                worker.kill()
                raise
            self._idle.append(worker)
            return result

    def close(self) -> None:
        """Ends the idle workers. A later call starts a new one."""
        while worker := self._idle_worker():
            worker.kill()

    def _forget(self) -> None:
        self._slots = threading.Semaphore(self.size)
        self._idle: list[_Worker] = []

    def _idle_worker(self) -> "_Worker | None":
        with contextlib.suppress(IndexError):
            # An idle worker sends nothing, so there is something to read only if it has died.
            while (worker := self._idle.pop()).connection.poll():
                worker.kill()
            return worker
        return None


class _Worker:
    def __init__(self, function: str, seconds: float, memory: int) -> None:
        self.seconds, self.is_ready = seconds, False
        self.connection, connection = Pipe()
        lifeline, self.lifeline = Pipe(duplex=False)
        descriptors = connection.fileno(), lifeline.fileno()
        with connection, lifeline:
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__, function, *map(str, (seconds, memory, *descriptors))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0"},
            )

    def call(self, arguments: tuple[Any, ...]) -> Any:
        try:
            if not self.is_ready:
                self.is_ready = self._receive(START_SECONDS)
            self.connection.send(arguments)
            return self._receive(self.seconds * STALL_FACTOR)
        except (EOFError, ConnectionError):
            if (status := self.kill()) == -signal.SIGPROF:
                raise LimitError(f"took more than {self.seconds:g} s") from None
            raise WorkerError(f"a worker ended with status {status}") from None

    def kill(self) -> int:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        self.lifeline.close()
        return self.process.wait()

    def _receive(self, seconds: float) -> Any:
        if not self.connection.poll(seconds):
            raise WorkerError(f"a worker gave no reply in {seconds:g} s")
        match self.connection.recv():
            case "result", result:
                return result
            case "limit", cause:
                raise LimitError(cause)
            case _, cause:
                raise WorkerError(cause)


def _serve(reference: str, seconds: float, memory: int, connection: Connection, lifeline: Connection) -> None:
    if os.fork() == 0:
        # A thread could not keep this watch: a long integer operation never lets go of the interpreter's lock.
        connection.close()
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)
    os.set_inheritable(connection.fileno(), False)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    try:
        function = pkgutil.resolve_name(reference)
        with contextlib.suppress(ValueError):  # macOS has no such limit, and a job's own may be lower.
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        connection.send(("result", True))
        while True:
            arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # The kernel ends the process when it runs out.
            result = function(*arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(("result", result))
    except MemoryError:
        connection.send(("limit", f"needed more than {memory >> 20} MiB"))
    except Exception as error:
        connection.send(("error", f"{reference} failed: {type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), *(Connection(int(number)) for number in sys.argv[4:]))
