"""How the settings and code that a folder was begun with differ from those that it is given now."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from etude.core.settings import Settings, flatten
from etude.data.paths import anchor_path, is_there, move_between, places_of

UNSET = "unset"


class Change(TypedDict):
    """A line of a run's `changes.jsonl`."""

    step: int
    """The last step trained before the change."""
    name: str
    """A setting's key, or the name of a file of the user's code."""
    before: Any
    after: Any
    """The setting's value, or the file's digest."""
    affects_scores: bool
    """If so, evaluations at `step` and later cannot be compared with earlier ones, nor rewards after `step`."""


def edits(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Each file whose digest differs, with its digest then and now. Renaming a file is no edit."""
    return {
        name: (before.get(name, UNSET), digest)
        for name, digest in now.items()
        if (before[name] != digest if name in before else digest not in before.values())
    }


def changes(stored: Mapping[str, Any], given: Settings | Mapping[str, Any], folder: Path) -> dict[str, tuple[Any, Any]]:
    """Each dotted key that differs, with its value then and now.

    A setting that is newer than the folder is no change while it is at its default, which only `Settings` can tell.
    Nor is a path that has moved with the project.
    """
    before, now = flatten(stored), flatten(given.to_table() if isinstance(given, Settings) else given)
    newer = tuple(_newer(stored, given))
    return {
        key: (before.get(key, UNSET), now.get(key, UNSET))
        for key in before | now
        if not _is_same(before.get(key), now.get(key), folder) and not f"{key}.".startswith(newer)
    }


def with_defaults(given: Any, stored: Any, defaults: Mapping[str, Any]) -> Any:
    """`given`, with each setting that it leaves unset and that was stored at one of these former defaults."""
    if not (isinstance(given, Settings | Mapping) and isinstance(stored, Mapping)):
        return given
    table = {key: with_defaults(value, stored.get(key), defaults) for key, value in dict(given).items()}
    table |= {
        key: value for key, value in defaults.items() if table.get(key, UNSET) is None and stored.get(key) == value
    }
    changed = {key: value for key, value in table.items() if value is not dict(given)[key]}
    if not changed:
        return given
    return given.model_copy(update=changed) if isinstance(given, Settings) else table


def _newer(stored: Any, given: Any, prefix: str = "") -> Iterator[str]:
    """The settings and whole tables that `stored` lacks and `given` has at their defaults, each ending in a dot."""
    if not (isinstance(stored, Mapping) and isinstance(given, Settings | Mapping)):
        return
    for key, value in dict(given).items():
        if key in stored:
            yield from _newer(stored[key], value, f"{prefix}{key}.")
        elif isinstance(given, Settings) and value == _default(given, key):
            yield f"{prefix}{key}."


def _default(settings: Settings, key: str) -> Any:
    field = type(settings).model_fields.get(key)
    return field and field.get_default(call_default_factory=True)


def _is_same(before: Any, now: Any, folder: Path) -> bool:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return all(_is_same(old, new, folder) for old, new in zip(before, now, strict=True))
    if before == now or not (isinstance(before, str) and isinstance(now, str) and before.startswith("/")):
        return bool(before == now)
    # Anchored, since a relative path that no longer exists reads as a hub id.
    old, new = move = move_between(before, anchor_path(now))
    if old == new or any(move == move_between(place, folder) for place in places_of(folder)):
        return True
    # The folder may lie outside the project, or be older than its list of places.
    is_project = folder.is_relative_to(new) or Path.cwd().is_relative_to(new)
    return is_project and old != Path(before) and not is_there(old)
