"""Finds and reads the user's Python files, without importing them."""

import ast
import functools
import importlib.util
import re
import site
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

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
        """None if it cannot be read as Python, which importing it will report."""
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
    """A script may keep the run's length in the same table or call as its reward's settings."""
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
