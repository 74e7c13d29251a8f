"""A sandbox that stays open, and runs scripts on request.

Its first process is a loop of bash that evaluates what it is sent, so an image needs nothing of etude's, and any engine
that passes on three standard streams will do. The loop puts all work in the background and so is always reading. When
its input closes, however etude ended, it exits, and the kernel ends every other process in the sandbox.
"""

import asyncio
import os
import resource
import secrets
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from etude.sandbox.bubblewrap import KilledError, SandboxError
from etude.sandbox.programs import last_words


class Stream:
    """What has been read from a pipe and not yet taken. Past `limit` bytes, only the start and the end are kept."""

    _END = 1 << 17

    def __init__(self, limit: int) -> None:
        self.near, self.far = os.pipe()
        os.set_blocking(self.near, False)
        os.fchmod(self.far, 0o666)  # For a program that opens /dev/stdout under a throwaway id.
        self.data, self.limit = bytearray(), limit
        self.is_closed = False

    @property
    def is_flooded(self) -> bool:
        return len(self.data) > self.limit

    def read(self) -> None:
        with suppress(BlockingIOError):
            self.data += (chunk := os.read(self.near, 1 << 16))
            self.is_closed = not chunk
            del self.data[self.limit : -self._END]

    def has(self, mark: str) -> bool:
        return 0 <= self.data.find(f"\0{mark} ".encode()) < self.data.rfind(0)

    def take(self, mark: str = "") -> tuple[str, str]:
        """The output before `mark` and the note that came with it; or all the output, if it has not come."""
        if mark and self.has(mark):
            before, _, rest = self.data.partition(f"\0{mark} ".encode())
            note, _, self.data = rest.partition(b"\0")
        else:
            before, note, self.data = self.data, bytearray(), bytearray()
        return before.decode(errors="surrogateescape"), note.decode(errors="replace")


def new_mark() -> str:
    return secrets.token_hex(8)


def print_mark(mark: str, note: str = "") -> str:
    """Bash that ends some output with `mark` and the expansion of `note`. No listing of it looks like the mark."""
    return f"printf '\\0%s %s\\0' {mark} \"{note}\""


# Descriptor 1 carries what scripts print, and 3 what the shell prints. With `set -m`, jobs can be interrupted.
_LOOP = (
    "exec 3>&2 2>/dev/null; unset LC_ALL; LC_ALL=C; set -m; trap : INT; "
    'while read -r size && IFS= read -rN "$size" request; do eval "$request"; done'
)
FIRST_PROCESS = ("bash", "--norc", "-c", _LOOP)
CONFINE = 'echo 1000 >/proc/self/oom_score_adj; [[ $processes ]] && ulimit -u "$processes"'
"""For all but the first process, which must be able to go on when memory or the prelude's `processes` have run out."""

PATIENCE = 120.0
"""Seconds for work that should take an instant, on a machine that may be very busy."""
_START_SECONDS = 600.0
_END_SECONDS = 10.0
_OPEN_FILES = 1 << 16
_ENGINE_FAILURES = (125, 137, 255)
"""The statuses with which engines report their own errors, or SIGKILL."""


class WreckedError(Exception):
    """What ran in the sandbox has made it useless."""


@dataclass(frozen=True, slots=True)
class Launch:
    command: Sequence[str]
    """What goes before the first process's command line."""
    variables: Mapping[str, str]
    """The engine's own environment."""
    prelude: str
    """Bash that sets the variables and limits of everything in the sandbox."""
    setup: str = ""
    """A script that must succeed before the sandbox is used."""
    removal: Sequence[str] = ()
    """A command that ends the sandbox, if killing the engine's process does not."""
    repeats_signals: bool = False
    """Whether the engine ends by the signal that ended the first process, as Apptainer does. Others exit 128 + N."""


class Result(NamedTuple):
    output: str
    """Standard output and error. Bytes that are not UTF-8 are escaped as surrogates, and can be sent back."""
    status: int | Literal["timeout", "too much output"]


def allow_open_files() -> None:
    """A sandbox holds three, and the usual limit of 1,024 is too low for 256 episodes and their requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Session:
    """An open sandbox, for one caller at a time. Nothing blocks the event loop, and any `await` may be cancelled.

    A `SandboxError` is the machine's fault, and a `WreckedError` the fault of what ran inside. A `KilledError` may
    be either's.
    """

    def __init__(self, launch: Launch, output_bytes: int) -> None:
        self._launch, self._output_bytes = launch, output_bytes
        self._unsent = bytearray()
        self._is_started = False

    async def __aenter__(self) -> Self:
        allow_open_files()
        self._replies, self.terminal = Stream(self._output_bytes), Stream(self._output_bytes)
        self._line, far_end = socket.socketpair()  # Unlike a pipe, it cannot be opened again through /proc.
        self._line.setblocking(False)
        try:
            self.process = subprocess.Popen(
                [*self._launch.command, *FIRST_PROCESS],
                stdin=far_end.fileno(),
                stdout=self._replies.far,
                stderr=self.terminal.far,
                cwd="/",
                env=self._launch.variables,
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )
        except OSError as error:
            self._hang_up()
            raise SandboxError(f"The sandbox did not start. {error}") from None
        finally:
            far_end.close()
            os.close(self._replies.far)
            os.close(self.terminal.far)
        try:
            self.send(self._launch.prelude)
            output, status = await self.run(self._launch.setup, seconds=_START_SECONDS)
            if status != 0:
                raise SandboxError(f"The sandbox could not be set up ({status}). {output[-500:].strip()!r}")
        except BaseException:
            await self.__aexit__()
            raise
        self.terminal.take()  # The engine's own remarks.
        self._is_started = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._hang_up()
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._end))

    async def run(self, script: str, stdin: str = "", seconds: float = PATIENCE) -> Result:
        """Runs a bash script. If it hits a limit, every process in the sandbox is killed, and the sandbox goes on."""
        mark = new_mark()
        escaped = stdin.replace("\\", "\\\\").replace("\0", "\\0000")
        feed = f"printf %b {shlex.quote(escaped)} | " if stdin else ""
        job = f"{feed}({CONFINE}; eval {shlex.quote(script)}) 2>&1; {print_mark(mark, '$?')}"
        self.send(f"{{ {job}; }} </dev/null 3>&- 4>&- 5>&- &")
        replies = self._replies
        await self.wait(lambda: replies.has(mark) or replies.is_flooded, seconds)
        is_flooded = replies.is_flooded
        output, status = replies.take(mark)
        if status.isdecimal() and len(status) < 4 and not is_flooded:  # What runs inside can garble the note.
            return Result(output, int(status))
        await self.kill_all()
        return Result(output, "too much output" if is_flooded else "timeout")

    async def kill_all(self) -> str:
        """Kills every process but the first. Returns what the terminal had still to show."""
        mark = new_mark()
        self.send(f"kill -KILL -1; wait; {print_mark(mark)}; {print_mark(mark)} >&3")
        if not await self.wait(lambda: self._replies.has(mark) and self.terminal.has(mark), PATIENCE):
            raise WreckedError("The sandbox no longer answers.")
        self._replies.take()
        return self.terminal.take(mark)[0]

    def send(self, request: str) -> None:
        """Queues bash for the first process to evaluate during the next `wait`. It must not block that process."""
        data = request.encode(errors="surrogateescape")
        self._unsent += b"%d\n%b" % (len(data), data)

    async def wait(self, until: Callable[[], bool], seconds: float) -> bool:
        """Sends and reads until the condition holds or the time is up. Between waits, a full pipe stops its writer."""
        deadline = time.monotonic() + seconds
        while True:
            if self._unsent:
                with suppress(BlockingIOError, ConnectionError):
                    del self._unsent[: self._line.send(self._unsent)]
            self._replies.read()
            self.terminal.read()
            if until():
                return True
            # The sandbox outlives an engine that is killed, and keeps the pipes open.
            if self._replies.is_closed or (self.process.poll() or 0) < 0:
                raise await self._cause_of_death()
            if time.monotonic() >= deadline:
                return False
            await self._activity(deadline - time.monotonic())

    async def _activity(self, seconds: float) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        timer = loop.call_later(seconds, woken.set)
        pipes = [stream.near for stream in (self._replies, self.terminal) if not stream.is_closed]
        for pipe in pipes:
            loop.add_reader(pipe, woken.set)
        if self._unsent:
            loop.add_writer(self._line, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            for pipe in pipes:
                loop.remove_reader(pipe)
            loop.remove_writer(self._line)

    async def _cause_of_death(self) -> Exception:
        status = await asyncio.to_thread(self._end)
        if not self._is_started:
            self.terminal.read()
            # An engine may follow the cause with a summary, or with advice on its usage.
            return SandboxError(f"The sandbox did not start. {last_words(self.terminal.data, lines=4)}")
        if status < 0 and self._launch.repeats_signals:
            status = 128 - status
        if status < 0 or status in _ENGINE_FAILURES:  # Nothing inside can signal the engine.
            return (SandboxError if status < 0 else KilledError)("The sandbox was killed from outside.")
        return WreckedError("The sandbox's first process has ended.")

    def _hang_up(self) -> None:
        self._line.close()
        os.close(self._replies.near)
        os.close(self.terminal.near)

    def _end(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_END_SECONDS)
        if self.process.returncode is None or self.process.returncode < 0:  # Only its exit shows that all has ended.
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        if (status := self.process.wait()) and self._launch.removal:
            subprocess.run(self._launch.removal, env=self._launch.variables, capture_output=True, check=False)
        return status
