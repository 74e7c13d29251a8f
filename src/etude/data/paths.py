"""Paths in settings. A relative one starts where it was written: at its recipe's folder, or the working folder."""

import io
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator

from etude.core.errors import EtudeError

Named = TypeVar("Named", str, Path)

PLACES = "places.json"
"""The file in which a folder of results lists every path that it has had when it was written to."""
_LONGEST_NAME, _LONGEST_PATH = 255, 4096  # bytes


class RecipeText(str):
    """A string that remembers the folder of the recipe it was read from."""

    folder: Path

    def __new__(cls, text: str, folder: Path = Path()) -> Self:
        self = super().__new__(cls, text)
        self.folder = folder
        return self


def _absolute(path: str | Path, written_as: object) -> Path:
    folder = written_as.folder if isinstance(written_as, RecipeText) else Path()
    # Not `resolve`: a link's target may lack the file's suffix, as in the hub's cache.
    return Path(os.path.abspath(folder / os.path.expanduser(path)))  # noqa: PTH100, PTH111


def anchor_path(value: Any) -> Any:
    return _absolute(value, value) if isinstance(value, str | Path) else value


def anchor_source(value: Any) -> Any:
    if not isinstance(value, str | Path) or value == "":
        return value
    path = _absolute(value, value)
    is_local = isinstance(value, Path) or value.startswith((".", "~", "/")) or is_there(path)
    return str(path if is_local else value)


def anchor_reference(value: Any) -> Any:
    """A built-in's name, `module:object`, or `file.py:object` with the file made absolute."""
    if not isinstance(value, str):
        return value
    file, _, name = value.rpartition(":")
    return f"{_absolute(file, value)}:{name}" if file.endswith(".py") else str(value)


def is_there(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (pathlib's raises for a text that is too long to be a path)


def places_of(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        return list(map(os.fspath, json.loads((folder / PLACES).read_bytes())))
    return []


def move_between(before: str | Path, now: str | Path) -> tuple[Path, Path]:
    """The folder that was renamed and its new name: the two paths without the ending that they share."""
    old, new = Path(before), Path(now)
    while old.name and old.name == new.name:
        old, new = old.parent, new.parent
    return old, new


def follow_move(path: str, holder: Path) -> str:
    """Where a path that `holder` stores is now, if it is gone and has moved along with the results around `holder`."""
    if not path.startswith("/") or is_there(path):
        return path
    for folder in (holder, *holder.parents):
        for place in reversed(places_of(folder)):
            old, new = move_between(place, folder)
            if Path(path).is_relative_to(old) and is_there(moved := new / Path(path).relative_to(old)):
                return str(moved)
    return path


def nameable(path: Named) -> Named:
    """Raises `ValueError` for a path that no file can have. Even asking whether it exists would fail."""
    name = os.fsencode(path)
    if b"\0" in name or len(name) >= _LONGEST_PATH or max(map(len, name.split(b"/"))) > _LONGEST_NAME:
        raise ValueError(f"no file can have the path {str(path)!r:.80}: it is too long, or holds a NUL. Correct it.")
    return path


LocalPath = Annotated[Path, BeforeValidator(anchor_path), AfterValidator(nameable)]
"""A file or folder, made absolute."""

Source = Annotated[str, BeforeValidator(anchor_source), AfterValidator(nameable)]
"""A local path, made absolute, or else a hub id."""


def temporary_file() -> io.BufferedRandom:
    """A file without a name in `TMPDIR`. A write that fails names that folder, which the system's error cannot."""
    with tempfile.TemporaryFile() as file:
        return io.BufferedRandom(_TemporaryFile(os.dup(file.fileno()), "r+"))


class _TemporaryFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise EtudeError(
                f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to a folder that has room."
            ) from None
