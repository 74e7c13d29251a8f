"""Bounds on values that users and models write as text. Within them, any value can be printed, pickled and stored."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

MAX_DEPTH = 100
"""Of JSON. Python's own limit depends on the stack, so what one caller could read, the next could fail to write."""

_MAX_DIGITS = 4300  # Python prints no longer integer, though it reads one in hexadecimal.
_TOO_LARGE = 10**_MAX_DIGITS


def bounded(value: Any, depth: int = MAX_DEPTH) -> Any:
    """`value`, or a `ValueError` if it is out of bounds."""
    level = [value]
    for _ in range(depth + 1):
        if any(isinstance(item, int) and abs(item) >= _TOO_LARGE for item in level):
            raise ValueError(f"a number has more than {_MAX_DIGITS:,} digits. Put it in quotes.")
        if not (level := [part for item in level for part in _parts(item)]):
            return value
    raise too_deep(depth)


def too_deep(depth: int = MAX_DEPTH) -> ValueError:
    return ValueError(f"tables or lists are nested more than {depth} deep. Flatten them.")


def read_json(text: str, **options: Any) -> Any:
    """`json.loads`, within bounds. Its only error is `ValueError`."""
    try:
        return bounded(json.loads(text, **options))
    except RecursionError:
        raise too_deep() from None


def without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """As an `object_pairs_hook`, it refuses a key's second value, which JSON's reader would let replace the first."""
    if len(table := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {repeated(key for key, _ in pairs)!r:.80} comes twice. Keep one.")
    return table


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return *value, *value.values()
    return value if isinstance(value, list | tuple | set) else ()
