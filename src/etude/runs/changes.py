"""How the settings and code that a folder was begun with differ from those that it is given now."""

from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from etude.core.paths import anchor_path
from etude.core.settings import Settings, flatten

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


def changes(stored: Mapping[str, Any], given: Settings | Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each dotted key that differs, with its value then and now.

    A setting that is newer than the folder is no change while it is at its default, which only `Settings` can tell.
    """
    before, now = flatten(stored), flatten(given.to_table() if isinstance(given, Settings) else given)
    newer = tuple(_newer(stored, given))
    return {
        key: (before.get(key, UNSET), now.get(key, UNSET))
        for key in before | now
        if not _is_same(before.get(key), now.get(key)) and not f"{key}.".startswith(newer)
    }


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


def _is_same(before: Any, now: Any) -> bool:
    # A relative path that no longer exists reads as a hub id.
    return bool(before == now or (isinstance(now, str) and before == str(anchor_path(now))))
