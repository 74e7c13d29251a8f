"""The base of every table of settings."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeGuard, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from etude.core.errors import EtudeError, nearest


class Settings(BaseModel):
    """A frozen table of settings that refuses unknown keys.

    A nested table changes only the keys that it gives. Since TOML has no null, `false` turns an optional setting off.
    It also empties a table of free keys. A check across fields is a `model_validator` that raises `ValueError`.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, table: object, prefix: str = "") -> Self:
        """Validates `table`, naming each faulty key after `prefix`."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            faults = dict.fromkeys(_describe(fault, cls, prefix) for fault in error.errors())
            raise EtudeError("\n".join(faults)) from None

    def overlaid_with(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """`table`, with the values that were set here for the keys that it lacks."""
        return {**{name: getattr(self, name) for name in self.model_fields_set}, **table}

    def is_changed(self, key: str) -> bool:
        """Whether a setting differs from its default. A stored recipe spells out the defaults too."""
        return bool(getattr(self, key) != type(self).model_fields[key].default)

    def to_table(self) -> dict[str, Any]:
        """Every setting as TOML can hold it. `parse` reads it back, unless it held Python objects."""
        # Iterating over `self` would give the values of cached properties too.
        values = ((key, getattr(self, key), field.default) for key, field in type(self).model_fields.items())
        return {key: _plain(value) for key, value, default in values if not (value is None and default is None)}

    @model_validator(mode="before")
    @classmethod
    def _overlay_defaults(cls, table: Any) -> Any:
        if isinstance(table, str | Path) and "name" in cls.model_fields:
            table = {"name": table}
        if not isinstance(table, Mapping):
            return table
        overlaid = {}
        for key, value in table.items():
            if key not in cls.model_fields:
                raise PydanticCustomError("unknown_key", "unknown key", {"key": key, "known": list(cls.model_fields)})
            field = cls.model_fields[key]
            kinds = get_args(field.annotation)
            if value is True and any(map(_is_settings, kinds)):
                value = {}
            if value is False and type(None) in kinds and bool not in kinds:
                value = None
            elif value is False and get_origin(field.annotation) in (dict, Mapping):
                value = {}
            elif isinstance(field.default, Settings) and isinstance(value, Mapping):
                value = field.default.overlaid_with(value)
            overlaid[key] = value
        return overlaid


def several(value: Any) -> Any:
    """Reads a list, also from comma-separated text, which needs no quotes in a shell."""
    return value if isinstance(value, list | tuple) else re.split(r"\s*,\s*", str(value).strip("[], "))


def leaves(table: Mapping[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value in nested tables, with the keys that lead to it. An empty table is a value."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, *above, key)
        else:
            yield (*above, key), value


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one table with dotted keys."""
    return {prefix + ".".join(map(str, keys)): value for keys, value in leaves(table)}


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested dicts and lists, with `change` applied to everything else in them."""
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    return [map_leaves(change, item) for item in value] if isinstance(value, list) else change(value)


def _plain(value: Any) -> Any:
    match value:
        case None:
            return False
        case bool() | int() | float():
            return value
        case str() | Path():
            return str(value)
        case Settings():
            return value.to_table()
        case Mapping():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return f"<Python object {getattr(value, '__qualname__', type(value).__qualname__)}>"


def _is_settings(kind: Any) -> TypeGuard[type[Settings]]:
    return isinstance(kind, type) and issubclass(kind, Settings)


def _dotted_keys(settings: type[Settings], prefix: str) -> Iterator[str]:
    for key, field in settings.model_fields.items():
        yield prefix + key
        for kind in (field.annotation, *get_args(field.annotation)):
            if _is_settings(kind) and kind is not settings:
                yield from _dotted_keys(kind, f"{prefix}{key}.")


def _describe(fault: ErrorDetails, root: type[Settings], prefix: str) -> str:
    # pydantic also lists the member of a union that it tried, such as `function-before[...]`.
    table = prefix + "".join(f"{part}." for part in fault["loc"] if "[" not in str(part))
    key = table.rstrip(".")
    match fault["type"]:
        case "unknown_key":
            word, known = str(fault["ctx"]["key"]), fault["ctx"]["known"]
            elsewhere = {dotted.rpartition(".")[2]: dotted for dotted in reversed(list(_dotted_keys(root, prefix)))}
            candidates = elsewhere | {name: table + name for name in known}
            match = word if word in candidates else nearest(word, known) or nearest(word, candidates)
            hint = f"Did you mean '{candidates[match]}'?" if match else f"The keys here are: {', '.join(known)}."
            return f"Unknown setting '{table}{word}'. {hint}"
        case "missing":
            return f"The setting '{key}' is required."
        case "value_error":
            return f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
    return f"{key}: {fault['msg'].replace('Input should', 'should')}, not {repr(fault['input'])[:80]}."
