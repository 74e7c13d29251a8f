"""Reads recipe files and `key=value` overrides into tables."""

import functools
import os
import re
import tomllib
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from etude.config.overrides import lay_over
from etude.core.errors import EtudeError, nearest
from etude.core.settings import Settings, leaves, map_leaves
from etude.data.paths import RecipeText, nameable
from etude.data.text import bounded, read_text, too_deep

SHIPPED = Path(str(resources.files("etude") / "recipes"))
LARGEST_FILE = 2**22
DEEPEST_NESTING = 32

# tomllib's time and memory grow with the square of a dotted key's length, so a long one is found before it is read.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{DEEPEST_NESTING + 1}}}", re.MULTILINE)


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def read_recipe(recipe: str | Path, kind: type[Settings] = Settings) -> dict[str, Any]:
    """The table in a TOML file, or in the shipped recipe of that name, laid over the recipe that it `extends`."""
    path = _find(recipe, Path())
    chain = {path.resolve(): (table := _read_table(path))}
    while (base := table.pop("extends", None)) is not None:
        if not isinstance(base, str):
            raise EtudeError(f"{path}: extends must be one file or shipped recipe, not {base!r:.80}.")
        path = _find(base, path.parent)
        if path.resolve() in chain:
            raise EtudeError(f"{path} extends itself, directly or through other recipes.")
        chain[path.resolve()] = table = _read_table(path)
    return functools.reduce(lambda base, own: lay_over(base, dict(leaves(own)), kind), reversed(chain.values()))


def _find(recipe: str | Path, folder: Path) -> Path:
    try:
        path = nameable(folder / os.path.expanduser(recipe))  # noqa: PTH111 (pathlib's raises for an unknown user)
    except ValueError as error:
        raise EtudeError(f"The recipe cannot be read: {error}") from None
    if path.is_file():
        return path
    if str(recipe) in shipped_recipes():
        return SHIPPED / f"{recipe}.toml"
    match = nearest(str(recipe), [*shipped_recipes(), *map(str, path.parent.glob("*.toml"))])
    hint = f"Did you mean '{match}'?" if match else "`etude list` names the shipped ones."
    raise EtudeError(f"The recipe '{recipe}' is neither a file nor a shipped recipe. {hint}")


def _read_table(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_FILE:
        raise EtudeError(f"{path} is too large for a recipe (over {LARGEST_FILE >> 20} MB). Is it a data file?")
    text, folder = read_text(path), path.absolute().parent
    try:
        table = _read_toml(text)
    except tomllib.TOMLDecodeError as error:
        raise EtudeError(f"{path} is not valid TOML: {error}.{_faulty_line(text, str(error))}") from error
    except ValueError as error:
        raise EtudeError(f"{path}: {error}") from None
    return dict(map_leaves(lambda value: RecipeText(value, folder) if isinstance(value, str) else value, table))


def _read_toml(text: str) -> Any:
    if _LONG_KEY.search(text):
        raise too_deep(DEEPEST_NESTING)
    try:
        return bounded(tomllib.loads(text), DEEPEST_NESTING)
    except RecursionError:
        raise too_deep(DEEPEST_NESTING) from None


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`key=value` arguments as a table with dotted keys. A value that is not TOML is text, so it needs no quotes."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key, re.ASCII) or key.count(".") > DEEPEST_NESTING:
            raise EtudeError(f"'{argument}' is not a setting. Write key=value with no spaces, such as steps=100.")
        try:
            value = _read_toml(f"value = {text}")["value"]
        except ValueError:
            value = text
        is_setting = isinstance(value, bool | int | float | str | list | dict)  # TOML also reads dates
        overrides[key] = {"True": True, "False": False}.get(text, value if is_setting else text)
    return overrides


def _faulty_line(text: str, message: str) -> str:
    if not (place := re.search(r"at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(place[1]) - 1][:200]
    if odd := re.search(r"[\u2018\u2019\u201c\u201d\u00a0\u200b]", line):
        return f"\n  {line}\nIt holds the character {odd[0]!a}, as word processors write. Use plain quotes and spaces."
    return f"\n  {line}"
