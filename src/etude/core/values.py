"""Bounds on values that users and models write as text. Within them, any value can be printed, pickled and stored."""

import ast
import json
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

MAX_DEPTH = 100
"""Of JSON. Python's own limit depends on the stack, so what one caller could read, the next could fail to write."""

_MAX_DIGITS = 4300  # Python prints no longer integer, though it reads one in hexadecimal.
_TOO_LARGE = 10**_MAX_DIGITS

# Python's parser warns of each `1if` or `"\d"` in a text. `catch_warnings` would not do: verifiers run in threads.
_SOURCE = "<literal>"
warnings.filterwarnings("ignore", module=_SOURCE)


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


def read_literal(text: str, depth: int = MAX_DEPTH) -> Any:
    """The value of JSON or of a Python literal, within bounds. Nothing is run, and the only error is `ValueError`."""
    try:
        try:
            value = json.loads(text, object_pairs_hook=without_repeats)
        except json.JSONDecodeError:
            tree = ast.parse(text.strip(), _SOURCE, mode="eval")
            value = ast.literal_eval(tree)  # It refuses a table within a key, which would be dumped at every level.
            for table in (node for node in ast.walk(tree) if isinstance(node, ast.Dict)):
                without_repeats([(key and ast.dump(key), None) for key in table.keys])
    except (RecursionError, MemoryError):
        raise too_deep(depth) from None
    except (TypeError, SyntaxError, OverflowError):
        raise ValueError("it is neither JSON nor a Python literal.") from None
    return bounded(value, depth)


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
