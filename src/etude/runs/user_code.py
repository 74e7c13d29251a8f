"""Digests of the user's code that some settings name or hold, so that an edit is noticed.

A file that is named counts whole, with the user's own modules that it imports. Of an object passed from Python, only
the code and constants that it can reach count, since the rest of its script may change freely.
"""

import dis
import functools
import hashlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from etude.core.settings import Settings
from etude.data.paths import anchor_reference
from etude.runs.python_files import PythonFile, is_users, locate_module

MOST_FILES = 500
"""Imports are followed no further, since a large library may be installed from its sources."""
WITHOUT_FILE = "the code passed from Python"

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):\w+")


def code_digests(settings: object) -> dict[str, str]:
    """A digest for each file's name, given settings or references. It runs none of the code."""
    first = _Walk({"steps"})
    first.settings(settings)
    # What the code assigns to is its state, such as a count of calls. The first walk finds those names.
    walk = _Walk(first.assigned)
    walk.settings(settings)
    return {
        name: hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest() for name, parts in walk.parts.items()
    }


def references_in(table: object) -> Iterator[str]:
    """Each `file.py:object` and `module:object` in a table as it was read, with the files made absolute."""
    if isinstance(table, str) and _REFERENCE.fullmatch(table):
        yield anchor_reference(table)
    elif isinstance(table, Mapping | list):
        for value in map(table.get, sorted(table)) if isinstance(table, Mapping) else table:
            yield from references_in(value)


class _Walk:
    def __init__(self, ignored: set[str]) -> None:
        self.parts: dict[str, list[object]] = defaultdict(list)
        self.assigned = set(ignored)
        self._ignored = ignored
        self._files: set[Path] = set()
        self._objects: dict[int, object] = {}

    def settings(self, value: object) -> None:
        match value:
            case Settings():
                if not _REFERENCE.fullmatch(str(getattr(value, "name", ""))):
                    self._object(type(value), None)
                self.settings(dict(value))
            case Mapping():
                self.settings([value[key] for key in sorted(value, key=str)])
            case list() | tuple():
                for item in value:
                    self.settings(item)
            case str() if _REFERENCE.fullmatch(value):
                where, _, name = value.rpartition(":")
                if where == "__main__":
                    self._object(getattr(sys.modules[where], name, None), None)
                else:
                    self._add_files([Path(where)] if where.endswith(".py") else locate_module(where, Path.cwd())[-1:])
            case _ if callable(value):
                self._object(value, WITHOUT_FILE)

    def _add_files(self, files: list[Path]) -> None:
        for file in files:  # the list grows, so the nearest imports come first
            if file in self._files or len(self._files) >= MOST_FILES or not (source := PythonFile.of(file)):
                continue
            self._files.add(file)
            self.parts[_name_of(file)].append(source.text)
            imported = (found for module in source.imports for found in locate_module(module, file.parent))
            files.extend(filter(is_users, imported))

    def _object(self, value: Any, owner: str | None, is_data: bool = True) -> None:
        """`owner` names the file that a constant counts under. Without `is_data`, only code counts."""
        if _is_constant(value):
            if owner and is_data:
                self.parts[owner].append(_spelt(value))
            return
        if id(value) in self._objects:
            return
        self._objects[id(value)] = value  # held, so that its id is not used again
        match value:
            case FunctionType():
                self._function(value, owner)
            case type():
                self._class(value)
            case ModuleType():
                self._add_files([Path(file)] if (file := vars(value).get("__file__")) and is_users(file) else [])
            case MethodType():
                self._variables({"function": value.__func__, "self": value.__self__}, owner)
            case staticmethod() | classmethod():
                self._object(value.__func__, owner)
            case property():
                self._object(value.fget, owner)
            case functools.cached_property():
                self.assigned.add(str(value.attrname))
                self._object(value.func, owner)
            case functools.partial():
                self._variables({"": value.func, **dict(enumerate(value.args)), **value.keywords}, owner, is_data)
            case dict() | list() | tuple():  # its data may be a cache or a log, so only the code in it counts
                for item in list(value.values() if isinstance(value, dict) else value):
                    if callable(item) or (isinstance(item, tuple) and any(map(callable, item))):
                        self._object(item, owner, is_data=False)
            case _ if own := self._class(type(value)):
                self._variables(getattr(value, "__dict__", {}), own, is_data)
            case _ if callable(value):  # such as functools.cache's wrapper
                self._object(inspect.getattr_static(value, "__wrapped__", None), owner, is_data=False)

    def _variables(self, variables: Mapping[Any, Any], owner: str | None, is_data: bool = True) -> None:
        for name, value in list(variables.items()):
            if name not in self._ignored:
                self._object(value, owner, is_data)

    def _class(self, kind: type) -> str | None:
        """Returns the name of its file, if it is the user's."""
        owners = {base: _owner(vars(sys.modules.get(base.__module__, sys))) for base in kind.__mro__}
        for base, owner in owners.items():
            if owner:
                self._variables(
                    {key: own for key, own in vars(base).items() if inspect.isfunction(own) or key[:2] != "__"}, owner
                )
        return owners[kind]

    def _function(self, function: FunctionType, caller: str | None) -> None:
        scope, enclosed = function.__globals__, {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                enclosed[name] = cell.cell_contents
        if not (owner := _owner(scope)):
            self._variables(enclosed, caller)  # a library's decorator or factory, and what it was given
            return
        self.parts[owner] += [_spelt(function.__code__), re.sub(r" at 0x\w+", "", repr(function.__annotations__))]
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        self._variables({name: parameter.default for name, parameter in parameters.items()}, owner)

        instructions = list(_instructions(function.__code__))
        stores = ("STORE_GLOBAL",) if function.__name__.endswith("init__") else ("STORE_GLOBAL", "STORE_ATTR")
        self.assigned |= {name for kind, name in instructions if kind in stores}
        self.assigned |= {name for kind, name in instructions if kind == "STORE_DEREF" and name in enclosed}
        read = {name: scope[name] for kind, name in instructions if kind == "LOAD_GLOBAL" and name in scope}
        file = Path(scope.get("__file__") or "")
        source = PythonFile.of(file)
        for variables, within in ((read, [""]), (enclosed, function.__code__.co_qualname.split("."))):
            for name, value in variables.items():
                # Its definition is steadier than its value, which may be the time, a path or a key.
                definition = source.definition(name, within) if source else []
                self.parts[owner] += definition
                self._variables({name: value}, owner, is_data=not definition)

        # Modules that it imports as it runs, and submodules that it reaches through a package.
        modules = [name for kind, name in instructions if kind == "IMPORT_NAME"]
        modules += [f".{name}" for name in modules if scope.get("__package__")]
        modules += [value.__name__ for value in read.values() if isinstance(value, ModuleType)]
        members = [name for kind, name in instructions if kind in ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")]
        for module in modules:
            if any(map(is_users, found := locate_module(module, file.parent))) or not found:
                inner = [
                    own for name in dict.fromkeys(members) for own in locate_module(f"{module}.{name}", file.parent)
                ]
                self._add_files(list(filter(is_users, found + inner)))


def _owner(scope: Mapping[str, Any]) -> str | None:
    """The name under which a module's code counts, or None for a library's."""
    if file := scope.get("__file__"):
        return _name_of(Path(file)) if is_users(file) else None
    return None if scope.get("__spec__") else WITHOUT_FILE  # a notebook has no spec, and a built-in module has


def _name_of(file: Path) -> str:
    """Without its folder, which may be renamed."""
    return f"{file.parent.name}/{file.name}" if file.name == "__init__.py" else file.name


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        yield instruction.opname, instruction.argval
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str | bytes | re.Pattern)


def _spelt(constant: object) -> object:
    """The same in every process. Of a function's code it leaves out the file and the line numbers."""
    match constant:
        case CodeType():
            return constant.co_code, constant.co_names, _spelt(constant.co_consts)
        case tuple():
            return tuple(map(_spelt, constant))
        case frozenset():
            return sorted(map(repr, constant))
        case re.Pattern():
            return constant.pattern, constant.flags
    return repr(constant)
