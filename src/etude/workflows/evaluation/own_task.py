"""The task that a run stored. A run may be anyone's, so what could act on this machine must be given again."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from etude.core.errors import EtudeError
from etude.core.paths import anchor_reference
from etude.core.recipes import override
from etude.core.records import Problem
from etude.core.settings import flatten
from etude.runs.run import TRAINING_ROWS, RunFolder
from etude.tasks.overlap import fingerprint
from etude.tasks.task import Task

_TEXT = ("train", "test", "template", "system", "examples", "prompt_column", "answer_column", "solution_column")
"""In any other setting, present or future, a colon is taken to name code or an address."""
_POWERS = ("unconfined", "key_variable")


def own_task(run: RunFolder, given: Mapping[str, Any]) -> Any:
    """The run's task with the user's `task.*` settings laid over it, or else the other task that they name."""
    stored = _as_table(run.config().get("task", {}))
    changes = flatten(given, "task.") if given else {}
    changes |= {key: anchor_reference(value) for key, value in changes.items() if key.endswith(".name")}
    guarded = dict(_guarded(stored))
    if "task.name" in changes and changes["task.name"] != guarded.get("task.name"):
        return given
    task = override({"task": stored}, changes)["task"]
    unasked = [(key, value) for key, value in _guarded(task) if key in guarded and changes.get(key) is not value]
    if unasked:
        listed = "".join(f"  {key}={value}\n" for key, value in unasked)
        raise EtudeError(
            f"The task of {run.path} has settings that are never taken from a run, since they name code, an address or "
            f"Python objects, or lift the sandbox:\n{listed}"
            "Give each of them again if you trust it, or choose a task with task.name."
        )
    return task


def training_rows(run: RunFolder, evaluated: Iterable[Task]) -> Sequence[Problem] | None:
    """The very rows that the run trained on, if they can be had without running its code."""
    stored = _as_table(run.config().get("task", {}))
    candidates = [task for task in evaluated if task.name == stored.get("name")]
    # Parsing a task imports the classes that it names. Its verifier, sandbox and judge act only when it judges.
    if not any(key.endswith(".name") for key, _ in _guarded(stored)):
        with suppress(EtudeError):
            candidates.insert(0, Task.parse(stored))
    for task in candidates:
        with suppress(EtudeError):
            problems = task.problems("train")
            run.check_data({TRAINING_ROWS: fingerprint(problems)})
            return problems
    return None


def _guarded(task: Mapping[str, Any], prefix: str = "task.") -> Iterator[tuple[str, Any]]:
    for key, value in task.items():
        if key == "tasks" and isinstance(value, Mapping | list):  # a mix, in which a part's label may be its name
            for label, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _guarded({"name": label, **_as_table(part)}, f"{prefix}tasks.{label}.")
            continue
        for setting, leaf in flatten({key: value}, prefix).items():
            is_reference = key not in _TEXT and ":" in str(leaf)
            is_power = setting.endswith(_POWERS) and leaf is not False
            if is_reference or is_power or str(leaf).startswith("<Python object"):
                yield setting, leaf


def _as_table(task: Any) -> Mapping[str, Any]:
    return task if isinstance(task, Mapping) else {"name": task}
