"""Users' text: decoding their files, and reading JSON and numbers within stated limits."""

import ast
import io
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from etude.core.errors import EtudeError

MAX_TEXT = 64 * 2**20
"""The most characters held at once: a whole recipe, or one row of a data file."""


def read_text(path: Path) -> str:
    """A small file's text, with every kind of line ending as a newline."""
    with open_bytes(path) as file, decoded(file, str(path)) as stream:
        text = stream.read(MAX_TEXT + 1)
    if len(text) > MAX_TEXT:
        raise EtudeError(f"{path} has more than {MAX_TEXT:,} characters. Check that it is the file you meant.")
    return text


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise EtudeError(f"Cannot read {path}: {error.strerror or error}.") from None


@contextmanager
def decoded(file: BinaryIO, name: str) -> Iterator[TextIO]:
    """`file` as text: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Older encodings cannot be told apart, so they are refused rather than guessed.
    """
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    encoding = json.detect_encoding(buffered.peek(4)[:4])  # By its mark, or the zero bytes of an ASCII character.
    stream = io.TextIOWrapper(buffered, encoding)
    try:
        yield stream
    except UnicodeDecodeError as error:
        place = f"{name}, line {_first_bad_line(stream)}," if stream.seekable() else name
        raise EtudeError(
            f"{place} is not {encoding.removesuffix('-sig').upper()} text (byte {error.object[error.start]:#04x}). "
            'Save it as UTF-8; in Excel, choose "CSV UTF-8".'
        ) from None
    finally:
        stream.detach().detach()  # Leaves `file` open for its owner.


def _first_bad_line(stream: io.TextIOWrapper) -> int:
    stream.seek(0)
    stream.reconfigure(errors="replace")
    line = 1
    while chunk := stream.read(2**20):
        good, bad, _ = chunk.partition("\N{REPLACEMENT CHARACTER}")
        line += good.count("\n")
        if bad:
            break
    return line


# Bounds on values that users and models write as text. Within them, any value can be printed, pickled and stored.

MAX_DEPTH = 100
"""How deep JSON may nest. Python's own limit depends on the stack, so writing what was read could fail."""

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
