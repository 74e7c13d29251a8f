"""Reads a sweep: a recipe, and a `grid` of the settings that vary."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.config.overrides import override
from etude.config.recipes import SHIPPED, parse_overrides, read_recipe
from etude.core.errors import EtudeError, suggest
from etude.core.settings import flatten
from etude.runs.sweep import GridCell
from etude.runs.user_code import code_digests, references_in
from etude.tasks.problems import digest

SWEEPS = SHIPPED / "sweeps"
MOST_CELLS = 20_000
_LONGEST_NAME = 160

Table = dict[str, Any]


@dataclass(frozen=True)
class Job:
    cell: GridCell
    settings: Table
    """A recipe with an `evaluate` table or, where `train` is false, the settings of an evaluation."""
    code: Mapping[str, str] = field(default_factory=dict)
    """A digest of each of the user's files that they name."""


@dataclass(frozen=True)
class Grid:
    jobs: Sequence[Job]
    slurm: Table

    def select(self, filters: Sequence[str], names: Sequence[str]) -> list[Job]:
        """The jobs that pass every `AXIS=LABEL,LABEL` filter and, if any names are given, have one of them."""
        by_name = {job.cell.name: job for job in self.jobs}
        if unknown := [name for name in names if name not in by_name]:
            raise EtudeError(f"The grid has no cell '{unknown[0]}'. --dry-run lists those that it has.")
        jobs = [by_name[name] for name in dict.fromkeys(names or by_name)]
        for text in filters:
            axis, _, wanted = text.partition("=")
            if axis not in (axes := self.jobs[0].cell.axes):
                raise EtudeError(f"--only takes AXIS=LABEL, and the grid has no axis '{axis}'. {suggest(axis, axes)}")
            labels = {job.cell.axes[axis] for job in self.jobs}
            words = [wanted] if wanted in labels else wanted.split(",")
            chosen = [word if word in labels else _label(_typed(word)) for word in words]  # 3e-6 is labelled 3e-06
            if unknown := [label for label in chosen if label not in labels]:
                raise EtudeError(f"The axis {axis} has no value '{unknown[0]}'. {suggest(unknown[0], labels)}")
            jobs = [job for job in jobs if job.cell.axes[axis] in chosen]
        if not jobs:
            raise EtudeError("No cell passes every --only. For several values of an axis, write AXIS=ONE,OTHER.")
        return jobs


def shipped_sweeps() -> list[str]:
    return sorted(path.stem for path in SWEEPS.glob("*.toml"))


def read_grid(sweep: str | Path, overrides: Mapping[str, Any]) -> Grid:
    """A cell's settings are the file's, then each axis's in turn, then the overrides."""
    from etude.training.recipe import Recipe  # imports torch, which a worker must not before it has its device

    base = read_recipe(_find(sweep), Recipe)
    axes = _axes({"grid": base.pop("grid", False)}, overrides)
    last = _without(overrides, "grid", "slurm")
    # Naming a component drops its settings. So names come first: those of the overrides, then those of the axes.
    base = override(base, _without(overrides, "grid"), Recipe)
    in_turn = sorted(axes, key=lambda axis: _setting(axis).count("."))
    if (slurm := base.pop("slurm", False)) is not False and not isinstance(slurm, dict):
        raise EtudeError('slurm is a table of sbatch\'s options, such as slurm.partition="gpu".')
    if not axes:
        raise EtudeError(
            f"{sweep} has no [grid] table. Give each setting that varies a list there, as in seed = [0, 1]."
        )
    for key in axes:
        if _setting(key) in map(_setting, flatten(last)):
            raise EtudeError(f"{key} is an axis of the grid. Set grid.{key}, or choose with --only {key}=LABEL.")
    if (count := math.prod(map(len, axes.values()))) > MOST_CELLS:
        raise EtudeError(f"The grid has {count:,} cells, and the limit is {MOST_CELLS:,}. Split it.")

    jobs, code_of = [], functools.cache(code_digests)
    for choice in itertools.product(*axes.values()):
        settings, labels = base, dict(zip(axes, choice, strict=True))
        for changes in (*(axes[axis][labels[axis]] for axis in in_turn), last):
            settings = override(settings, changes)  # a table without a name holds for every component on an axis
        code = code_of(tuple(references_in(settings)))
        jobs.append(Job(GridCell(_name(labels), labels, settings_digest({**settings, **code})), settings, code))
    [(name, copies)] = Counter(job.cell.name.casefold() for job in jobs).most_common(1)
    if copies > 1:
        raise EtudeError(f"Two cells would share the folder {name}. Give their values labels that differ more.")
    return Grid(jobs, slurm or {})


def settings_digest(settings: Mapping[str, Any]) -> str:
    return f"{digest(sorted(flatten(settings).items())):016x}"


def _find(sweep: str | Path) -> Path:
    if (path := Path(sweep).expanduser()).is_file():
        return path
    if str(sweep) in shipped_sweeps():
        return SWEEPS / f"{sweep}.toml"
    raise EtudeError(f"'{sweep}' is neither a file nor a shipped sweep. {suggest(str(sweep), shipped_sweeps())}")


def _without(table: Mapping[str, Any], *names: str) -> Table:
    return {key: value for key, value in table.items() if key.partition(".")[0] not in names}


def _axes(*tables: Mapping[str, Any]) -> dict[str, dict[str, Table]]:
    """From the tables' `grid` keys. A later axis replaces an earlier one for the same setting, and no other."""
    latest: dict[str, tuple[str, Any]] = {}
    for key, values in (item for table in tables for item in flatten(table).items()):
        if key == "grid":
            latest.clear()
        elif (axis := key.removeprefix("grid.")) != key:
            latest[_setting(axis)] = axis, values
    return {axis: _values(axis, values) for axis, values in latest.values()}


def _setting(key: str) -> str:
    """`objective=d1` and `objective.name=d1` set the same thing."""
    return key.removesuffix(".name")


def _values(axis: str, values: Any) -> dict[str, Table]:
    """Each value's label, and the settings that it changes. A table with a `label` may change any."""
    if isinstance(values, str) and "," in values:  # as written in a shell
        values = [_typed(word.strip()) for word in values.strip("[]").split(",")]
    labelled: dict[str, Table] = {}
    for value in values if isinstance(values, list) else [values]:
        if isinstance(value, Mapping) and "label" in value:
            label, changes = str(value["label"]), {key: own for key, own in value.items() if key != "label"}
        else:
            label, changes = _label(value), {axis: value}
        if label in labelled:
            raise EtudeError(f"grid.{axis} has '{label}' twice. Remove one, or give each a label.")
        labelled[label] = changes
    if not labelled:
        raise EtudeError(f"grid.{axis} has no values. Give it some, or remove it.")
    return labelled


def _typed(word: str) -> Any:
    """As a file would hold it, so that a cell is the same wherever its values were written."""
    return parse_overrides([f"value={word}"])["value"]


def _label(value: Any) -> str:
    match value:
        case Mapping():
            return " ".join(_label(own) if key == "name" else f"{key}={_label(own)}" for key, own in value.items())
        case list():
            return "+".join(map(_label, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _name(labels: Mapping[str, str]) -> str:
    """Safe as a folder's name and as a shell's word. A number says little without its axis."""
    words = (label if label[:1].isalpha() else f"{axis}-{label}" for axis, label in labels.items())
    name = "_".join(re.sub(r"[^\w.+]+", "-", word).strip("-.") for word in words)
    is_usable = name and len(name.encode()) <= _LONGEST_NAME
    return name if is_usable else f"{name[: _LONGEST_NAME // 4]}{digest(labels):016x}"
