"""A shell in an open sandbox that keeps its folder and variables, and whose commands can be left running."""

import shlex
import time
from dataclasses import dataclass
from typing import Literal

from etude.sandbox.session import CONFINE, Session, new_mark, print_mark

_PULSE_SECONDS = 0.25
"""How often a shell that has not answered is checked for life."""
_INTERRUPT_SECONDS = 1.0

State = Literal["done", "running", "shell ended", "timeout", "too much output"]


@dataclass(frozen=True, slots=True)
class Output:
    text: str
    state: State
    """After any but the first two, the next command starts a new shell in the same folder."""
    status: int | None = None


class Shell:
    """An interactive bash without a terminal: Ctrl-C and syntax errors end the command and not the shell.

    It reads commands from the first process's descriptor 4, and the commands read their input from descriptor 5.
    """

    def __init__(self, session: Session, command_seconds: float) -> None:
        self._session, self._command_seconds = session, command_seconds
        self._mark = ""
        self._deadline: float | None = None
        self.folder, self.python = ".", ""

    @property
    def is_busy(self) -> bool:
        """Whether the last command had not been seen to end."""
        return self._deadline is not None

    def start(self, command: str) -> None:
        """Starts a command, in a new shell if there is none. `read` follows it."""
        self._mark, self._deadline = new_mark(), time.monotonic() + self._command_seconds
        line = f"_mark={self._mark}; eval {shlex.quote(command)} <&5 2>&1 6>&- 5<&-\n"
        self._session.send(f'kill -0 "$shell" || {{ {self._opening()}; }}; printf %s {shlex.quote(line)} >&4 &')

    def type(self, text: str) -> None:
        self._session.send(f"printf %s {shlex.quote(text)} >&5 &")

    def interrupt(self) -> None:
        self._session.send('kill -INT -- "-$shell"')

    async def read(self, seconds: float, *, unless_talking: bool = False) -> Output:
        """What the command prints until it ends or `seconds` pass, which `unless_talking` counts from any output."""
        assert self._deadline is not None
        terminal = self._session.terminal
        heard, patience = 0, time.monotonic() + seconds
        while not await self._has_ended(min(_PULSE_SECONDS, patience - time.monotonic())):
            if unless_talking and len(terminal.data) > heard:
                heard, patience = len(terminal.data), time.monotonic() + seconds
            if time.monotonic() >= self._deadline:
                self.interrupt()  # Gives a test runner the chance to say where it hung.
                await self._has_ended(_INTERRUPT_SECONDS)
                return await self._stop("timeout")
            if time.monotonic() >= patience:
                return Output(terminal.take()[0], "running")
            self._session.send(f'kill -0 "$shell" || {{ wait "$shell"; {print_mark(self._mark, "$?")} >&3; }}')
        if terminal.is_flooded:
            return await self._stop("too much output")
        self._deadline = None
        text, note = terminal.take(self._mark)
        status, _, place = note.partition("\n")
        if not place:
            return Output(text, "shell ended", _number(status))
        self.python, _, self.folder = place.partition("\n")
        return Output(text, "done", _number(status))

    async def _has_ended(self, seconds: float) -> bool:
        terminal = self._session.terminal
        return await self._session.wait(lambda: terminal.has(self._mark) or terminal.is_flooded, seconds)

    async def _stop(self, state: State) -> Output:
        self._deadline = None
        text = self._session.terminal.take(self._mark)[0]
        await self._session.kill_all()
        return Output(text, state)

    def _opening(self) -> str:
        # The mark is printed once a command, and input that the command left unread is thrown away.
        report = (
            "_status=$?; [[ $_mark ]] && { while read -t 0 -u 5; do read -ru 5 -t 0.1; done; hash -r; "
            "hash python || :; _place=${BASH_CMDS[python]-}$'\\n'$PWD; "
            + print_mark("$_mark", "$_status\n$_place")
            + " >&6; _mark=; }"
        )
        first_line = f"set +o history +H; exec 6>&1; readonly PROMPT_COMMAND={shlex.quote(report)}\n"
        return (
            f"exec 4<> <(:) 5<> <(:); printf %s {shlex.quote(first_line)} >&4; "
            f"{{ {CONFINE}; cd {shlex.quote(self.folder)}; "
            "exec bash --norc --noediting +m -i; } <&4 >&3 3>&- 4>&- & shell=$!"
        )


def _number(status: str) -> int | None:
    """A command can tamper with what its shell reports."""
    return int(status) if status.isdecimal() and len(status) < 4 else None
