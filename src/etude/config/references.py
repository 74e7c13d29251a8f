"""Finds the user's own objects, named `module:object` or `file.py:object`."""

import functools
import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.core.errors import EtudeError, suggest


def load_object(reference: str, source: bytes | None = None) -> Any:
    """Imports what `reference` names. This runs the user's code, so never call it on what a stored run holds.

    `source` stands in for what the named file holds now.
    """
    where, _, name = reference.rpartition(":")
    if source is None and where.endswith(".py") and not Path(where).is_file():
        raise EtudeError(f"'{reference}' names the file {where}, which does not exist.")
    try:
        module = (
            _import_file(Path(where), source or Path(where).read_bytes()) if where.endswith(".py") else _import(where)
        )
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == where]
        place = f"{where}, line {lines[-1]}," if lines else f"'{where}'"
        raise EtudeError(f"{place} failed on import: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise EtudeError(f"{where} defines no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def _import(module: str) -> ModuleType:
    # Unlike `python`, a console script does not search the working folder.
    _make_importable(Path.cwd())
    return importlib.import_module(module)


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Runs each version of a file once, so that an edit takes effect in a notebook."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _make_importable(path.parent)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
