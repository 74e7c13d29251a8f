"""A folder of results that one process at a time may write, and that goes on only with the settings it began with."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import tomli_w
from filelock import FileLock, Timeout

from etude.core.errors import EtudeError
from etude.core.settings import Settings, flatten, map_leaves
from etude.data.paths import PLACES, anchor_path, follow_move, is_there, move_between, places_of
from etude.data.text import read_text
from etude.runs import atomic

FORMAT = 2
FORMER_DEFAULTS: Mapping[int, Mapping[str, Any]] = {
    1: {"correct_at": 1.0, "cap": 0.05, "correction": None, "headroom": 3.0},
}
"""Each older format's defaults. A folder keeps those of the format that it began in, so that its figures compare."""
LOCK = ".lock"
TASK_PACING = ("timeout", "concurrency")
"""A task's settings that say how its verifier is run, and not what it pays."""

Given = TypeVar("Given", bound=Settings | Mapping[str, Any])


class Folder:
    kind: ClassVar[str]
    """Names the file that marks such a folder, and the folder itself in messages."""
    may_rise: ClassVar[tuple[str, ...]] = ()
    """The settings that can be raised after the start."""
    may_change: ClassVar[tuple[str, ...]] = ()
    """The settings and tables that say how the work is done and not what it is, in any stage. `*` is any text."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._marker = self.path / f"{self.kind}.json"
        self._config = self.path / "config.toml"

    @property
    def exists(self) -> bool:
        return self._marker.is_file()

    @property
    def has_begun(self) -> bool:
        """Whether its settings are fixed. A start that fails before then can be tried again with others."""
        return self._config.exists()

    @property
    def format(self) -> int:
        """The format that the folder began in."""
        return int(self._facts().get("format", FORMAT))

    def config(self) -> dict[str, Any]:
        """The resolved settings, as plain data. Paths that have moved along with the folder are as they are now."""
        self._read_marker()
        try:
            config: dict[str, Any] = map_leaves(self._with_moved_path, tomllib.loads(read_text(self._config)))
        except tomllib.TOMLDecodeError as error:
            raise EtudeError(f"{self._config} is damaged: {error}") from error
        return config

    def as_begun(self, settings: Given) -> Given:
        """The settings, under the defaults of the release that began this folder."""
        defaults = FORMER_DEFAULTS.get(self.format)
        return with_defaults(settings, self.config(), defaults) if defaults else settings

    def check(self, settings: Settings | Mapping[str, Any], is_final: bool = False) -> None:
        """Refuses a folder that holds other files, or was begun with other settings. Writes nothing."""
        if not self.exists:
            if self.path.exists() and not (self.path.is_dir() and all(map(_is_ignorable, self.path.iterdir()))):
                raise EtudeError(f"{self.path} exists and is not an etude {self.kind}. Choose another --out.")
            return
        self._read_marker()
        if not self.has_begun:
            return
        if refused := self._refused(changes(self.config(), self.as_begun(settings), self.path), is_final):
            lines = [f"  {key}: {before!r} -> {now!r}" for key, (before, now) in refused.items()]
            raise EtudeError("\n".join([f"{self.path} was begun with other settings:", *lines, self.remedy(refused)]))

    @contextmanager
    def claim(self, settings: Settings | Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for this process. The system lets go of the lock when a process dies."""
        self.check(settings)
        lock = FileLock(self.path / LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise EtudeError(f"{self.path} is in use by another process. Stop it, or choose another --out.") from None
        except OSError as error:
            raise atomic.unwritable(self.path, error.strerror) from error
        try:
            self.check(settings)
            yield
        finally:
            lock.release()
            if not self.exists:
                with suppress(OSError):
                    (self.path / LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def fingerprints(self) -> Mapping[str, str]:
        """Those of the data that the folder was begun with, by name."""
        return dict(self._facts().get("data", {}))

    def check_data(self, fingerprints: Mapping[str, str]) -> None:
        """Refuses data that has changed. Each key names some data, and a new one, such as a checkpoint's, is fine."""
        stored = self.fingerprints()
        if changed := [name for name, value in fingerprints.items() if stored.get(name, value) != value]:
            raise EtudeError(f"Since {self.path} was begun, {' and '.join(changed)} changed. {self.remedy(changed)}")

    def begin(self, settings: Mapping[str, Any], fingerprints: Mapping[str, str], **facts: Any) -> None:
        """Stores the settings. The fingerprints and `facts` go in the marker file, such as `run.json`."""
        atomic.delete_leftovers(self.path)
        self.mark(fingerprints, **facts)
        places = [place for place in places_of(self.path) if place != str(self.path)]
        atomic.write_text(self.path / PLACES, json.dumps([*places, str(self.path)]) + "\n")
        atomic.write_text(self._config, tomli_w.dumps(settings))

    def note_move(self, settings: Settings) -> None:
        """Lists the former place of a folder that is older than its list of places, given settings that it accepts.

        Its checkpoints name their base by its former path, which can then be followed.
        """
        if not self.has_begun or places_of(self.path):
            return
        before, now = flatten(self.config()), flatten(settings.to_table())
        gone = [key for key, path in before.items() if str(path).startswith("/") and not is_there(path)]
        moves = {move_between(before[key], now[key]) for key in gone if isinstance(now.get(key), str)}
        places = [
            old / self.path.relative_to(new) for old, new in moves if old != new and self.path.is_relative_to(new)
        ]
        if places:
            atomic.write_text(self.path / PLACES, json.dumps(sorted(map(str, places))) + "\n")

    def mark(self, fingerprints: Mapping[str, str], **facts: Any) -> None:
        marker = {"format": FORMAT, **self._facts(), "data": {**self.fingerprints(), **fingerprints}, **facts}
        atomic.write_text(self._marker, json.dumps(marker, indent=2) + "\n")

    @classmethod
    def is_free(cls, key: str) -> bool:
        """Whether a setting may take any value after the start."""
        within_stage = re.sub(r"^stages\.[^.]+\.", "", key)
        return any(fnmatchcase(f"{within_stage}.", f"{name}.*") for name in cls.may_change)

    def remedy(self, changed: Collection[str]) -> str:
        """What a user can do who has `changed` these settings or data."""
        return "Choose another --out."

    def _with_moved_path(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        file, suffix, name = value.partition(".py:")
        return f"{follow_move(f'{file}.py', self.path)}:{name}" if suffix else follow_move(value, self.path)

    def _refused(self, changed: Mapping[str, tuple[Any, Any]], is_final: bool) -> dict[str, tuple[Any, Any]]:
        return {key: values for key, values in changed.items() if not self._allows(key, *values, is_final)}

    def _allows(self, key: str, before: Any, now: Any, is_final: bool) -> bool:
        if key in self.may_rise and not is_final:
            return isinstance(before, int) and bool(now >= before)
        return self.is_free(key)

    def _facts(self) -> dict[str, Any]:
        return self._read_marker() if self.exists and self.has_begun else {}

    def _read_marker(self) -> dict[str, Any]:
        try:
            marker: dict[str, Any] = json.loads(self._marker.read_bytes())
            version = int(marker["format"])
        except (OSError, ValueError, LookupError, TypeError):
            raise EtudeError(
                f"{self.path} is not an etude {self.kind}: it has no readable {self._marker.name}."
            ) from None
        if version > FORMAT:
            raise EtudeError(f"{self.path} has format {version}, and this etude reads up to {FORMAT}. Upgrade etude.")
        return marker


def _is_ignorable(path: Path) -> bool:
    return path.name in (LOCK, ".DS_Store") or path.name.startswith(atomic.UNFINISHED)


# How the settings and code that a folder was begun with differ from those that it is given now.

UNSET = "unset"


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
    unset = table.keys() - given.model_fields_set if isinstance(given, Settings) else ()
    # A setting that is off is stored as `false`, or not at all.
    table |= {key: value for key, value in defaults.items() if key in unset and (stored.get(key) or None) == value}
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
