"""Worker processes, and a pool of them: they run maths checks, users' reward functions and the cells of a sweep.

Each calls one trusted function, and is killed when a call costs too much. It is a fresh interpreter that imports
only the function's module. It has a session of its own, out of reach of a terminal's Ctrl-C, and ends with everything
it started when its owner does, however that happens.
"""

import atexit
import builtins
import contextlib
import io
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

import psutil

START_SECONDS = 120.0
EXIT_SECONDS = 3.0
STALL_FACTOR = 20
"""A call that waits this many times its CPU allowance was held up by the machine, and not by its input."""
LEAKED_BYTES, LEAKED_HANDLES = 512 << 20, 200
"""A worker is replaced once it holds this much more than after its first call, and twice as much."""
SHOWN_BYTES = 1 << 20
"""Of what one call prints, the end is shown."""


class LimitError(Exception):
    """The input cost more time or memory than a call may use."""


class WorkerError(Exception):
    """A worker could not start, died or stalled, or its function raised."""


class NoReplyError(WorkerError):
    """A call outlasted the wait for it."""


class Workers:
    """Calls `module:function` in up to `size` processes, started on demand. Any thread may call it."""

    def __init__(
        self, function: str, *, size: int, seconds: float, memory: int, user_code: tuple[Any, ...] | None = None
    ) -> None:
        """`seconds` is CPU time a call (0 for any), so that a busy machine changes no result. `memory` is in bytes.

        With `user_code`, each worker first calls `function(*user_code)` for the function to serve. What that prints is
        shown, what it writes to files is flushed after each call, and it is given time to exit.
        """
        self.function, self.size, self.seconds, self.memory, self.user_code = function, size, seconds, memory, user_code
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.close)

    def __call__(self, *arguments: Any, wait: float | None = None) -> Any:
        """`wait` is the most seconds on the clock for the call itself."""
        with self._slots:
            worker = self._idle_worker() or WorkerProcess(self.function, self.seconds, self.memory, self.user_code)
            try:
                wait = wait or self.seconds * STALL_FACTOR
                worker.submit(arguments, max(START_SECONDS, wait))
                result = worker.result(wait)
            except BaseException:
                worker.kill()
                raise
            if worker.is_leaking():
                _dismiss([worker])
            else:
                self._idle.append(worker)
            return result

    def close(self) -> None:
        """Ends the idle workers. A later call starts a new one."""
        _dismiss(list(iter(self._idle_worker, None)))

    def _forget(self) -> None:
        self._slots = threading.Semaphore(self.size)
        self._idle: list[WorkerProcess] = []

    def _idle_worker(self) -> "WorkerProcess | None":
        with contextlib.suppress(IndexError):
            # An idle worker sends nothing, so there is something to read only if it has died.
            while (worker := self._idle.pop()).connection.poll():
                worker.kill()
            return worker
        return None


def _dismiss(workers: Collection["WorkerProcess"]) -> None:
    for worker in workers:
        worker.connection.close()  # All first, so that they exit side by side.
    for worker in workers:
        worker.close(0 if worker.user_code is None else EXIT_SECONDS)


class WorkerProcess:
    """One process, for one call at a time. The arguments are those of `Workers`, and more environment `variables`."""

    def __init__(
        self,
        function: str,
        seconds: float = 0,
        memory: int = resource.RLIM_INFINITY,
        user_code: tuple[Any, ...] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.seconds, self.user_code, self.is_ready = seconds, user_code, False
        self._first_usage: tuple[int, int] | None = None
        # A file, unlike a pipe, never makes the worker wait, and keeps what it printed before it hung or died.
        self._output = None if user_code is None else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.connection, connection = Pipe()
        lifeline, self.lifeline = Pipe(duplex=False)
        descriptors = connection.fileno(), lifeline.fileno()
        python = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0"}
        with connection, lifeline:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", __file__, function, *map(str, (seconds, memory, *descriptors))],
                stdin=subprocess.DEVNULL,
                stdout=self._output or subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,
                env={**os.environ, **python, **(variables or {})},
            )

    def submit(self, arguments: tuple[Any, ...], start_seconds: float = START_SECONDS) -> None:
        """Starts a call, once the worker is ready. `connection` becomes readable when the call ends."""
        with contextlib.suppress(EOFError, ConnectionError):  # It has died, as `result` will find.
            if not self.is_ready:
                self.connection.send(None if self.user_code is None else (self.user_code, _open_paths()))
                self.is_ready = self._receive(start_seconds)
            self.connection.send(arguments)

    def result(self, wait: float | None = None) -> Any:
        try:
            result = self._receive(wait)
        except (EOFError, ConnectionError):
            if (status := self.close(EXIT_SECONDS)) == -signal.SIGPROF:
                raise LimitError(f"took more than {self.seconds:g} s") from None
            if status >= 0:
                raise WorkerError(f"a worker ended with status {status}") from None
            hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
            raise WorkerError(f"a worker was ended by {signal.Signals(-status).name}{hint}") from None
        self._show_output()
        return result

    def close(self, wait: float | None = None) -> int:
        """Gives it `wait` seconds to exit by itself, or any time, then kills whatever is left. Returns its status."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(wait)
        return self.kill()

    def is_leaking(self) -> bool:
        try:
            process = psutil.Process(self.process.pid)
            usage = process.memory_info().rss, process.num_fds() + process.num_threads()
        except psutil.Error:  # It has died, which the next call finds.
            return False
        self._first_usage = self._first_usage or usage
        limits = zip(self._first_usage, (LEAKED_BYTES, LEAKED_HANDLES), strict=True)
        return any(now > first + max(first, leak) for now, (first, leak) in zip(usage, limits, strict=True))

    def kill(self) -> int:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        self.lifeline.close()
        status = self.process.wait()
        if self._output:
            self._show_output()
            self._output.close()
            self._output = None
        return status

    def _show_output(self) -> None:
        if self._output and (size := self._output.tell()):
            self._output.seek(max(0, size - SHOWN_BYTES))
            sys.stderr.write(self._output.read().decode(errors="replace"))
            self._output.truncate(self._output.seek(0))

    def _receive(self, seconds: float | None) -> Any:
        if not self.connection.poll(seconds):
            raise NoReplyError(f"a worker gave no reply in {seconds:g} s")
        match self.connection.recv():
            case "result", result:
                return result
            case "limit", cause:
                raise LimitError(cause)
            case _, cause:
                raise WorkerError(cause)


def _open_paths() -> set[str]:
    return {file.path for file in psutil.Process().open_files()}


def _watch_files(shared: Collection[str], importing: threading.Lock) -> Callable[[], None]:
    """Returns what flushes every file that the worker has opened, so that a kill loses nothing of earlier calls.

    The owner imported the user's module too, so no file is emptied a second time. One that the owner holds open, such
    as a log, is appended to. One that the import only begins, such as a table with its header, is left alone.
    """
    files, plain_open = weakref.WeakSet[IO[Any]](), io.open

    def watched_open(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if "w" in mode and not isinstance(file, int):
            path = Path(os.fsdecode(file)).resolve()
            if str(path) in shared:
                mode = mode.replace("w", "a")
            elif importing.locked() and "+" not in mode and path.is_file() and path.stat().st_size:
                file = os.devnull
        files.add(opened := plain_open(file, mode, *arguments, **keywords))
        return opened

    def flush() -> None:
        for file in list(files):
            with contextlib.suppress(ValueError):  # It is closed.
                file.flush()

    builtins.open = io.open = watched_open
    return flush


def _serve(reference: str, seconds: float, memory: int, connection: Connection, lifeline: Connection) -> None:
    if os.fork() == 0:
        # A thread could not keep this watch: a long integer operation never lets go of the interpreter's lock.
        connection.close()
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)
    os.set_inheritable(connection.fileno(), False)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    try:
        function, flush = pkgutil.resolve_name(reference), None
        if setup := connection.recv():
            user_code, shared = setup
            flush = _watch_files(shared, importing := threading.Lock())
            with importing:
                function = function(*user_code)
        with contextlib.suppress(ValueError):  # macOS has no such limit, and a job's own may be lower.
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        connection.send(("result", True))
        while True:
            arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # The kernel ends the process when it runs out.
            result = function(*arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
            if flush:
                flush()
            connection.send(("result", result))
    except (EOFError, ConnectionError):  # The owner has no more calls.
        return
    except MemoryError:
        connection.send(("limit", f"needed more than {memory >> 20} MiB"))
    except Exception as error:
        connection.send(("error", f"{reference} failed: {type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), *(Connection(int(number)) for number in sys.argv[4:]))
