"""Errors that the user can fix, and helpers for their messages."""

import difflib
import importlib.util
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

_SECRET_NAME = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|COOKIE|(^|_)(PASS|PAT|AUTH|DSN)|_PWD)(_|\d|$)",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_SHORTEST_SECRET = 6  # A shorter value, such as "1" or "false", is a switch, and occurs in any text.


class EtudeError(Exception):
    """A fault in the user's settings, files or machine. The message names the cause and the remedy.

    The command line prints it without a traceback and exits with status 2.
    """


class DivergedError(EtudeError):
    """The weights no longer give finite numbers, so they must not replace a checkpoint."""


def require_extra(module: str, extra: str) -> None:
    """Refuses to go on without an optional package. It is not imported."""
    if importlib.util.find_spec(module) is None:
        raise EtudeError(f"The package {module} is missing. Install the extra: pip install 'etude[{extra}]'.")


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a misspelling of."""
    matches = difflib.get_close_matches(word, list(candidates), n=1)
    return matches[0] if matches else None


def suggest(word: str, candidates: Iterable[str]) -> str:
    """A sentence that suggests the nearest candidate to an unknown name, or else lists them all."""
    choices = sorted(candidates)
    match = nearest(word, choices)
    return f"Did you mean '{match}'?" if match else f"The choices are: {', '.join(choices)}."


def without_secrets(text: str) -> str:
    """`text` with `$NAME` in place of the value of each secret environment variable, also as a URL would spell it."""
    secrets: dict[str, str] = {}
    for name, value in os.environ.items():
        # A variable may hold several keys, which are used one at a time.
        own = [value.strip(), *map(str.strip, value.split(","))] if _SECRET_NAME.search(name) else []
        for secret in [*_PASSWORD_IN_URL.findall(value), *own]:
            if len(secret) >= _SHORTEST_SECRET:
                raw = os.fsencode(secret)
                secrets |= dict.fromkeys((secret, quote(raw), quote_plus(raw), repr(secret)[1:-1]), f"${name}")
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, secrets[secret])
    return text


def error_number(error: Exception) -> int:
    """The errno, or 0. Libraries written in Rust, such as tokenizers and safetensors, give it only in the message."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else 0
