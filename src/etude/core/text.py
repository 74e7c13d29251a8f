"""Decodes users' text files: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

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
    """`file` as a stream of text. Older encodings cannot be told apart, so they are refused rather than guessed."""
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
