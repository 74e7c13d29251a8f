"""Components: settings whose `name` chooses their class, built in or the user's own."""

import functools
import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from pydantic import ModelWrapValidatorHandler, model_validator

from etude.config.references import load_object
from etude.core.errors import EtudeError, suggest
from etude.core.settings import Settings
from etude.data.paths import anchor_reference

_NAME = re.compile(r'^    name: str = "(\w+)"$', re.MULTILINE)


class Component(Settings):
    """One of a family of interchangeable things, such as the tasks. A direct subclass of `Component` heads a family.

    A built-in member gives `name` a default. A user's own is named by `module:Class` or `file.py:Class`.
    """

    package: ClassVar[str | None] = None
    """Holds the built-in members, imported on demand. Without it, members are defined beside their head."""

    name: str

    @classmethod
    def names(cls) -> list[str]:
        """The family's built-in members."""
        return sorted(members_in(cls.package) if cls.package else cls._imported_members())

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
            importlib.import_module(members_in(cls.package)[name])
        return cls._imported_members()[name]

    def overlaid_with(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """`table` laid over these settings, or `table` alone if it names another member of the family."""
        is_same = table.get("name", self.name) == self.name
        return {**super().overlaid_with(table), "name": self.name} if is_same else dict(table)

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


def domain_of(task_name: str) -> str:
    """A task's name without the path of a user's file."""
    return task_name.rpartition(":")[2]


def by_label(tasks: Sequence[Any]) -> dict[str, Any]:
    """A list of tasks, given as names, tables or objects, as a table from each one's domain."""
    labelled: dict[str, Any] = {}
    for task in tasks:
        label = domain_of(str(task.get("name") if isinstance(task, Mapping) else getattr(task, "name", task)))
        if label in labelled:
            raise EtudeError(f"tasks names {label} twice. Label each in a table, as in tasks.easy.name={label}.")
        labelled[label] = task
    return labelled


def family_at(kind: type[Settings], key: str) -> type[Component] | None:
    """The family whose member the setting `key` names, if it is such a setting."""
    family = getattr(kind.model_fields.get(key), "annotation", None)
    return family if isinstance(family, type) and issubclass(family, Component) else None


def default_name(kind: type[Settings], table: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    """The component that the nameless table at `keys` stands for, given the names that `table` has above it."""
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


def _reference_to(kind: type) -> str:
    """How a stored recipe finds a user's class again. A script is not named by its file, which would run twice."""
    file = kind.__module__ != "__main__" and getattr(sys.modules.get(kind.__module__), "__file__", None)
    return f"{file or kind.__module__}:{kind.__name__}"


def members_in(package: str) -> dict[str, str]:
    """Each built-in member's name and module. They are read from the source, since importing may take torch along."""
    return _read_members(package, *importlib.import_module(package).__path__)


@functools.cache
def _read_members(package: str, *folders: str) -> dict[str, str]:
    files = [file for folder in folders for file in Path(folder).glob("*.py")]
    return {name: f"{package}.{file.stem}" for file in files for name in _NAME.findall(file.read_text("utf-8"))}
