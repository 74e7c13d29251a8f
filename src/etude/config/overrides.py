"""Lays settings over others: a recipe over the one that it extends, a stage over its recipe, a command over a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.config.components import Component, by_label, default_name, family_at
from etude.core.errors import EtudeError, suggest
from etude.core.settings import Settings, flatten, leaves

_FREE_KEYS = frozenset({"body", "chat_options", "config", "env", "variables"})
"""The tables that etude hands on to another program, whatever keys they have."""
NOT_COMPONENTS = _FREE_KEYS | {"model", "teacher", "wandb"}
"""The tables whose `name` is one setting among others. A stored run's components cannot be asked, as that runs code."""


class _Unpacked(dict[str, Any]):
    """The settings of an object from Python, which is made again once all its changes are in."""

    def __init__(self, settings: Settings) -> None:
        named = {"name": settings.name} if isinstance(settings, Component) else {}
        super().__init__(_copied(settings.overlaid_with(named)))
        self.kind = type(settings)


def override(table: Mapping[str, Any], overrides: Mapping[str, Any], kind: type[Settings] = Settings) -> dict[str, Any]:
    """`table` with the overrides, dotted or nested, laid over it.

    Naming another component selects its defaults: the settings that `table` gave the one before are dropped.
    `kind` is what the table will be parsed as, which tells what a component without a name is.
    """
    return lay_over(table, {tuple(key.split(".")): value for key, value in flatten(overrides).items()}, kind)


def lay_over(table: Mapping[str, Any], changes: Mapping[tuple[str, ...], Any], kind: type[Settings]) -> dict[str, Any]:
    """As `override`, for keys that may have a dot in them."""
    result: dict[str, Any] = _copied(table)
    for keys in sorted(changes, key=lambda keys: (len(keys), keys[-1] != "name")):
        if isinstance(changes[keys], str):
            _name_default(result, keys[:-1] if keys[-1] == "name" else keys, kind)
        _set(result, list(keys), _copied(changes[keys]))
    return {key: _packed(value, key) for key, value in result.items()}


def spelt_out(table: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """`table`, with `false` for what it lacks and would otherwise inherit when it is laid over `base`."""
    result = dict(table)
    for key, inherited in base.items():
        own = table.get(key)
        if key not in table or (key in _FREE_KEYS and inherited and not own):
            result[key] = False
        elif isinstance(own, Mapping) and isinstance(inherited, Mapping):
            is_same = key in NOT_COMPONENTS or own.get("name") == inherited.get("name")
            result[key] = spelt_out(own, inherited) if is_same else own
    return result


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
                result |= lay_over(base, dict(leaves(own, key)), kind)
    return result


def _table_at(key: str, value: Any) -> Mapping[str, Any]:
    if value is not False and not isinstance(value, Mapping):
        raise EtudeError(f"{key} must be a table or false, as in defaults.objective.wd1.epochs=8.")
    return value or {}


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


def _packed(value: Any, path: str) -> Any:
    if not isinstance(value, dict):
        return value
    table = {key: _packed(item, f"{path}.{key}") for key, item in value.items()}
    return value.kind.parse(table, f"{path}.") if isinstance(value, _Unpacked) else table


def _set(table: dict[str, Any], keys: list[str], value: Any) -> None:
    """Sets a nested key. Text in a table's place is its `name`, and a component with a new name loses its settings."""
    key, *deeper = keys
    below = table.get(key)
    if not deeper and isinstance(value, str | Path) and isinstance(below, dict | Component):
        deeper = ["name"]
    if deeper:
        below = table[key] = _as_table(key, below)
        if deeper == ["name"] and key not in NOT_COMPONENTS and below.get("name", value) != value:
            below = table[key] = {}
        _set(below, deeper, value)
    elif not _only_turns_on(key, value, below):
        table[key] = value


def _as_table(key: str, value: Any) -> dict[str, Any]:
    """Any other spelling of a table as one, so that a key can be set in it."""
    match value:
        case dict():
            return value
        case Settings():
            return _Unpacked(value)
        case str() | Path():
            return {"name": value}
        case list() | tuple() if key == "tasks":
            return dict(_copied(by_label(value)))
    return {}


def _only_turns_on(key: str, value: Any, below: Any) -> bool:
    """Whether `value` says no more than that the table `below` is on, as a header with no keys under it does."""
    if isinstance(value, dict) and not value:
        return bool(_as_table(key, below))
    return value is True and isinstance(below, dict | Settings)
