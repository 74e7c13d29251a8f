"""Reads recipe files and `key=value` overrides into one table."""

import functools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from etude.config.components import default_name, family_at
from etude.core.errors import EtudeError, nearest, suggest
from etude.core.settings import Settings, flatten, leaves, map_leaves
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
    return functools.reduce(lambda base, own: _lay_over(base, dict(leaves(own)), kind), reversed(chain.values()))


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


def override(table: Mapping[str, Any], overrides: Mapping[str, Any], kind: type[Settings] = Settings) -> dict[str, Any]:
    """`table` with the overrides, dotted or nested, laid over it.

    Naming another component selects its defaults: the settings that `table` gave the one before are dropped.
    `kind` is what the table will be parsed as, which tells what a component without a name is.
    """
    return _lay_over(table, {tuple(key.split(".")): value for key, value in flatten(overrides).items()}, kind)


def fill_defaults(table: Mapping[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """`table` without its `defaults`, which fill in the keys that its named components leave unset.

    `defaults.objective.wd1` holds settings for the objective wd1, and so they outlast the naming of other objectives.
    """
    result = {key: value for key, value in table.items() if key != "defaults"}
    for key, by_name in _table_at("defaults", table.get("defaults", False)).items():
        if not (family := family_at(kind, key)):
            families = [key for key in kind.model_fields if family_at(kind, key)]
            raise EtudeError(f"defaults.{key} is no kind of component. {suggest(key, families)}")
        for name, settings in _table_at(f"defaults.{key}", by_name).items():
            if name not in family.names():
                raise EtudeError(f"defaults.{key} has '{name}', which is not built in. {suggest(name, family.names())}")
            own, settings = result.get(key), _table_at(f"defaults.{key}.{name}", settings)
            own = {"name": own} if isinstance(own, str) else own
            if isinstance(own, Mapping) and own.get("name") == name:
                base = {key: {**settings, "name": name}}
                result |= _lay_over(base, dict(leaves(own, key)), kind)
    return result


def _table_at(key: str, value: Any) -> Mapping[str, Any]:
    if value is not False and not isinstance(value, Mapping):
        raise EtudeError(f"{key} must be a table or false, as in defaults.objective.wd1.epochs=8.")
    return value or {}


def _lay_over(table: Mapping[str, Any], changes: Mapping[tuple[str, ...], Any], kind: type[Settings]) -> dict[str, Any]:
    result: dict[str, Any] = _copied(table)
    for keys in sorted(changes, key=lambda keys: (len(keys), keys[-1] != "name")):
        if isinstance(changes[keys], str):
            _name_default(result, keys[:-1] if keys[-1] == "name" else keys, kind)
        _set(result, list(keys), _copied(changes[keys]), is_component=False)
    return result


def _name_default(table: dict[str, Any], keys: tuple[str, ...], kind: type[Settings]) -> None:
    """Writes the default component's name into the table at `keys`, so that `_set` can tell if it changes."""
    own: Any = table
    for key in keys:
        own = own.get(key) if isinstance(own, dict) else None
    if isinstance(own, dict) and "name" not in own and (name := default_name(kind, table, keys)):
        own["name"] = name


def _copied(value: Any) -> Any:
    """Copies tables and nothing else, since a value from Python may be a whole data set."""
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _set(table: dict[str, Any], keys: list[str], value: Any, is_component: bool) -> None:
    """Sets a nested key. Text in a table's place is its `name`, and a component with a new name loses its settings."""
    key, *deeper = keys
    if key == "name" and is_component and table.get("name", value) != value:
        table.clear()
    below = table.get(key)
    if not deeper and _only_turns_on(value, below):
        return
    if isinstance(below, Settings) and deeper and (deeper != ["name"] or value == getattr(below, "name", None)):
        _set(own := below.overlaid_with({}), deeper, value, is_component=False)
        table[key] = type(below).parse(own, f"{key}.")
        return
    if not deeper and not (isinstance(value, str | Path) and isinstance(below, dict)):
        table[key] = value
        return
    if not isinstance(below, dict):
        below = table[key] = {"name": below} if isinstance(below, str | Path) else {}
    _set(below, deeper or ["name"], value, is_component=key != "model")


def _only_turns_on(value: Any, below: Any) -> bool:
    """Whether `value` says no more than that the table `below` is on, as a header with no keys under it does."""
    if isinstance(value, dict) and not value:
        return isinstance(below, dict | Settings | str | Path)
    return value is True and isinstance(below, dict | Settings)


def _faulty_line(text: str, message: str) -> str:
    if not (place := re.search(r"at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(place[1]) - 1][:200]
    if odd := re.search(r"[\u2018\u2019\u201c\u201d\u00a0\u200b]", line):
        return f"\n  {line}\nIt holds the character {odd[0]!a}, as word processors write. Use plain quotes and spaces."
    return f"\n  {line}"
