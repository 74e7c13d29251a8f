"""Typed settings, and components: settings whose `name` chooses their class."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeGuard, cast, get_args

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from etude.core.errors import EtudeError, nearest, suggest
from etude.core.paths import anchor_reference
from etude.core.references import load_object


class Settings(BaseModel):
    """A frozen table of settings that refuses unknown keys.

    A nested table changes only the keys that it gives. Since TOML has no null, `false` turns an optional setting off.
    A check across fields is a `model_validator` that raises `ValueError`.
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

    @classmethod
    def default_name(cls, table: Mapping[str, Any], keys: Sequence[str]) -> str | None:
        """The component that the nameless table at `keys` stands for, given the names that `table` has above it."""
        kind: type[Settings] = cls
        default = None
        for key in keys:
            if key not in kind.model_fields:
                return None
            default, table = getattr(default, key, kind.model_fields[key].default), table[key]
            if not isinstance(default, Settings):
                return None
            kind = type(default)
            if isinstance(default, Component) and table.get("name", default.name) != default.name:
                family = next(base for base in kind.__mro__ if Component in base.__bases__)
                kind, default = cast(type[Component], family).find(str(anchor_reference(table["name"]))), None
        return default.name if isinstance(default, Component) else None

    def is_changed(self, key: str) -> bool:
        """Whether a setting differs from its default. A stored recipe spells out the defaults too."""
        return bool(getattr(self, key) != type(self).model_fields[key].default)

    def to_table(self) -> dict[str, Any]:
        """Every setting as TOML can hold it. `parse` reads it back, unless it held Python objects."""
        fields = type(self).model_fields
        return {key: _plain(value) for key, value in self if not (value is None and fields[key].default is None)}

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
            elif isinstance(field.default, Settings) and isinstance(value, Mapping):
                base = {name: getattr(field.default, name) for name in field.default.model_fields_set}
                if isinstance(field.default, Component):
                    is_same = value.get("name", field.default.name) == field.default.name
                    base = {**base, "name": field.default.name} if is_same else {}
                value = {**base, **value}
            overlaid[key] = value
        return overlaid


class Component(Settings):
    """One of a family of interchangeable things, such as the tasks. A direct subclass of `Component` heads a family.

    A built-in member gives `name` a default. A user's own is named by `module:Class` or `file.py:Class`.
    """

    package: ClassVar[str | None] = None
    """Holds one module per built-in member, imported on demand. Without it, members are defined beside their head."""

    name: str

    @classmethod
    def names(cls) -> list[str]:
        """The family's built-in members."""
        return modules_in(cls.package) if cls.package else sorted(cls._imported_members())

    @classmethod
    def find(cls, name: str) -> type[Self]:
        """The member of this family that `name` stands for."""
        if ":" in name:
            found = load_object(name)
            if not (isinstance(found, type) and issubclass(found, cls)):
                raise EtudeError(f"'{name}' must be a subclass of {cls.__module__}.{cls.__name__}.")
            return found
        if name not in cls.names():
            raise EtudeError(f"There is no {cls.__name__.lower()} '{name}'. {suggest(name, cls.names())}")
        if cls.package:
            importlib.import_module(f"{cls.package}.{name}")
        return cls._imported_members()[name]

    @classmethod
    def _imported_members(cls) -> dict[str, type[Self]]:
        members: dict[str, type[Self]] = {}
        for subclass in cls.__subclasses__():
            if subclass.__module__.startswith("etude."):
                members |= subclass._imported_members()
                if isinstance(name := subclass.model_fields["name"].default, str):
                    members[name] = subclass
        return members

    @model_validator(mode="wrap")
    @classmethod
    def _choose_member(cls, table: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(table, str):
            table = {"name": table}
        if not isinstance(table, Mapping):
            return validate(table)
        if Component not in cls.__bases__:
            is_named = "name" in table or not cls.model_fields["name"].is_required()
            return validate(table if is_named else {**table, "name": _reference_to(cls)})
        if not isinstance(table.get("name"), str):
            raise ValueError(f"needs a name, one of: {', '.join(cls.names())}.")
        name = anchor_reference(table["name"])
        return cls.find(name).model_validate({**table, "name": name})


def _reference_to(kind: type) -> str:
    """How a stored recipe finds a user's class again. A script is not named by its file, which would run twice."""
    file = kind.__module__ != "__main__" and getattr(sys.modules.get(kind.__module__), "__file__", None)
    return f"{file or kind.__module__}:{kind.__name__}"


def several(value: Any) -> Any:
    """A list may be written with commas alone, which needs no quotes in a shell."""
    return value if isinstance(value, list | tuple) else re.split(r"\s*,\s*", str(value).strip("[], "))


def modules_in(package: str) -> list[str]:
    """The names of a package's modules, without importing them."""
    return sorted(module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__))


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one table with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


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
