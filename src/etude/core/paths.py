"""Paths in settings. A relative one starts where it was written: at its recipe's folder, or the working folder."""

import os
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator

Named = TypeVar("Named", str, Path)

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
    is_local = isinstance(value, Path) or value.startswith((".", "~", "/")) or os.path.exists(path)  # noqa: PTH110
    return str(path if is_local else value)


def anchor_reference(value: Any) -> Any:
    """A built-in's name, `module:object`, or `file.py:object` with the file made absolute."""
    if not isinstance(value, str):
        return value
    file, _, name = value.rpartition(":")
    return f"{_absolute(file, value)}:{name}" if file.endswith(".py") else str(value)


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
