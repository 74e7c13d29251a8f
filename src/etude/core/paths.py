"""Paths in settings. A relative one starts where it was written: at its recipe's folder, or the working folder."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator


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


LocalPath = Annotated[Path, BeforeValidator(anchor_path)]
"""A file or folder, made absolute."""

Source = Annotated[str, BeforeValidator(anchor_source)]
"""A local path, made absolute, or else a hub id."""
