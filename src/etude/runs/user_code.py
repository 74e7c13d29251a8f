"""Digests of the user's code that some settings name or hold, so that an edit is noticed.

A file that is named counts whole, with the user's own modules that it imports. Of an object passed from Python, only
the code and constants that it can reach count, since the rest of its script may change freely.
"""

import ast
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from etude.core.settings import Settings
from etude.data.paths import anchor_reference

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
    """Collects, by file, the code and constants that some settings can reach."""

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
                self.parts[owner].append(_canonical(value))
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
        self.parts[owner] += [_canonical(function.__code__), re.sub(r" at 0x\w+", "", repr(function.__annotations__))]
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
    """The file's name without its folder, which may be renamed."""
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


def _canonical(constant: object) -> object:
    """A form of the constant that is the same in every process. Code is without its file and line numbers."""
    match constant:
        case CodeType():
            return constant.co_code, constant.co_names, _canonical(constant.co_consts)
        case tuple():
            return tuple(map(_canonical, constant))
        case frozenset():
            return sorted(map(repr, constant))
        case re.Pattern():
            return constant.pattern, constant.flags
    return repr(constant)


# Finds and reads the user's Python files, without importing them.

_LIBRARIES: tuple[str | Path, ...] = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)


class PythonFile:
    """A file's code, without its comments, its layout and what only starts a run."""

    def __init__(self, content: bytes) -> None:
        tree = ast.parse(content)
        if any(
            isinstance(node, ast.Call) and re.search(r"\btrain$", ast.unparse(node.func)) for node in ast.walk(tree)
        ):
            _blank_steps(tree)
        self._assignments = list(_assignments(tree, ""))
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if __name__ == '__main__':")]
        self.text = ast.unparse(tree)
        self.imports: list[str] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self.imports += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = "." * node.level + (f"{node.module}." if node.module else "")
                self.imports += [package + alias.name for alias in node.names]

    @staticmethod
    def of(file: Path) -> "PythonFile | None":
        """The parsed file, or None if it cannot be read as Python, which importing it will report."""
        with suppress(OSError, SyntaxError, ValueError):
            return _parsed(file.read_bytes())
        return None

    def definition(self, name: str, within: Sequence[str]) -> list[str]:
        """The statements that assign a variable in these functions ("" is the module), and those that they read."""
        names, found = [name], []
        for wanted in names:
            for scope, target, statement in self._assignments:
                if target == wanted and (scope in within or (not scope and wanted != name)):
                    found.append(ast.unparse(statement))
                    read = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
                    names += [other for other in dict.fromkeys(read) if other not in names]
        return found


_parsed = functools.lru_cache(1024)(PythonFile)


def _assignments(parent: ast.AST, scope: str) -> Iterator[tuple[str, str, ast.AST]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                while isinstance(target, ast.Subscript | ast.Attribute):
                    target = target.value
                yield from ((scope, name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))
        elif not isinstance(node, ast.expr):
            is_scope = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            yield from _assignments(node, getattr(node, "name", "") if is_scope else scope)


def _blank_steps(script: ast.AST) -> None:
    """Removes each value of `steps`, which may be raised, and may share a table or call with the reward's settings."""
    for node in ast.walk(script):
        if isinstance(node, ast.keyword) and node.arg == "steps":
            node.value = ast.Constant(None)
        elif isinstance(node, ast.Dict):
            for place, key in enumerate(node.keys):
                if isinstance(key, ast.Constant) and key.value == "steps":
                    node.values[place] = ast.Constant(None)


def locate_module(module: str, folder: Path) -> list[Path]:
    """The files that importing `module` from `folder` would run, outermost first. A last part may be no module."""
    parts, level = module.lstrip(".").split("."), len(module) - len(module.lstrip("."))
    folders = [(folder / ("../" * (level - 1))).resolve() if level else folder]
    if not level:
        with suppress(ImportError, ValueError):
            if spec := importlib.util.find_spec(parts[0]):
                places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
                folders = [Path(place).parent for place in places]
    files = [file for package in folders if level and (file := package / "__init__.py").is_file()]
    for part in parts:
        candidates = (file for own in folders for file in (own / part / "__init__.py", own / f"{part}.py"))
        files += [file for file in candidates if file.is_file()][:1]
        folders = [own / part for own in folders]
    return files


@functools.cache
def is_users(file: str | Path) -> bool:
    return "site-packages" not in Path(file).parts and not any(map(Path(file).is_relative_to, _LIBRARIES))
