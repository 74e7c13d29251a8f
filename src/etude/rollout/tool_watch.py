"""Stops a run in which a tool has only ever raised, since the model would be blamed for it."""

import re
import sqlite3
import traceback
from collections import Counter
from pathlib import Path

from etude.core.environment import Call, Observation, Tool
from etude.core.errors import EtudeError, without_secrets
from etude.envs.tool_threads import THREAD_ERRORS

# How many errors of each kind a tool may raise before it has worked once.
ON_BAD_ARGUMENTS = 1000
ON_OTHER_ERRORS = 50
ON_BUGS = 1

_BAD_ARGUMENTS = (
    *(ValueError, LookupError, ArithmeticError, SyntaxError, AssertionError),
    *(FileNotFoundError, sqlite3.OperationalError),
)
_OWN_FOLDER = Path(__file__).parents[1]


class BrokenToolError(EtudeError):
    """It ends the run, and not only an episode."""


class ToolWatch:
    def __init__(self) -> None:
        # By name and description, since the tasks of a mix may have different tools of one name.
        self._working: set[tuple[str, str]] = set()
        self._raised: Counter[tuple[tuple[str, str], int]] = Counter()

    def observe(self, tool: Tool, call: Call, observation: Observation) -> None:
        key, error = (tool.name, tool.description), observation.raised
        if not observation.failed:
            self._working.add(key)
        if error is None:
            return
        if any(text in str(error) for text in THREAD_ERRORS):  # It can work by chance, when a thread's id is reused.
            raise BrokenToolError(
                f"The tool {tool.name} uses something that is tied to another thread. Open a sqlite connection in "
                "each call, or once at the top of the tool's file. Set signal handlers in the tool's own code.\n"
                + _user_traceback(error)
            )
        limit = _limit(error, call)
        self._raised[key, limit] += 1
        if key not in self._working and self._raised[key, limit] >= limit:
            advice = (
                "Its code has a fault. Mend it."
                if limit == ON_BUGS
                else f"It raised an error like this in {limit:,} calls. Mend it, or if the model is at fault, have it "
                "return its complaint as text."
            )
            raise BrokenToolError(f"The tool {tool.name} has never worked. {advice}\n{_user_traceback(error)}")


def _limit(error: Exception, call: Call) -> int:
    """A model may pass bad arguments for many steps before it learns better."""
    frames = traceback.extract_tb(error.__traceback__)
    is_in_given_code = any(frame.filename == "<string>" for frame in frames)  # as `eval` names it
    if isinstance(error, NameError) and not is_in_given_code:
        return ON_BUGS
    given = (re.escape(str(value)) for value in call.arguments.values() if 0 < len(str(value)) <= 200)
    is_quoted = any(re.search(rf"(?<!\w){value}(?!\w)", str(error)) for value in given)
    if is_in_given_code or is_quoted or isinstance(error, _BAD_ARGUMENTS):
        return ON_BAD_ARGUMENTS
    return ON_BUGS if isinstance(error, ImportError) else ON_OTHER_ERRORS


def _user_traceback(error: Exception) -> str:
    """The traceback from the user's first line on."""
    frames = error.__traceback__
    while frames and _OWN_FOLDER in Path(frames.tb_frame.f_code.co_filename).parents:
        frames = frames.tb_next
    return without_secrets("".join(traceback.format_exception(type(error), error, frames)).rstrip())
