"""Errors that are the user's to mend, and the wording they share."""

import difflib
import re
from collections.abc import Iterable


class EtudeError(Exception):
    """A fault in the user's settings, files or machine. The message names the cause and the remedy.

    The command line prints it without a traceback and exits with status 2.
    """


class DivergedError(EtudeError):
    """The weights no longer give finite numbers, so they must not replace a checkpoint."""


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a misspelling of."""
    matches = difflib.get_close_matches(word, list(candidates), n=1)
    return matches[0] if matches else None


def suggest(word: str, candidates: Iterable[str]) -> str:
    """The sentence that follows "there is no such thing": a near miss, or else the choices."""
    choices = sorted(candidates)
    match = nearest(word, choices)
    return f"Did you mean '{match}'?" if match else f"The choices are: {', '.join(choices)}."


def error_number(error: Exception) -> int:
    """The system's, or 0. Libraries written in Rust, such as tokenizers and safetensors, give it only in a message."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else 0
