"""Chooses an evaluation's tasks and loads their problems, all before any model."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from etude.config.components import domain_of
from etude.core.errors import EtudeError
from etude.core.records import Problem, Split, Verdict
from etude.core.wording import counted
from etude.report.terminal import Display
from etude.rollout import heldout
from etude.runs.logs import Record
from etude.tasks.dataset import DatasetTask
from etude.tasks.named.mix import Mix
from etude.tasks.tagged import PuzzleTask
from etude.tasks.task import Task

SUITE = (
    *("gsm8k", "math", "countdown", "sudoku", "mbpp", "humaneval", "kodcode", "knights_and_knaves"),
    *("hellaswag", "mmlu", "arc_e", "arc_c", "mmlu_pro", "gpqa", "guru"),
)
"""The data sets of the Block-R1 benchmark."""

ADJECTIVES: Mapping[Split, str] = {"train": "training", "test": "held-out"}


@dataclass(frozen=True)
class EvaluationSet:
    task: Task
    split: Sequence[Problem]
    """All the problems of the split that is evaluated."""
    problems: Sequence[Problem]
    """Those to attempt."""

    def manifest(self, label: str) -> Iterator[Record]:
        """The problems to attempt, so that their attempts can be read without the task, its code or its downloads."""
        chosen, counts = {problem.id for problem in self.problems}, Counter[str]()
        for problem in self.split:
            task, domain = self.task, label
            if isinstance(task, Mix):
                task, domain = task.origin(problem)[0], problem.domain.partition("/")[0]
            if problem.id in chosen:
                best = task.best_score(task.weigh(Verdict.of(True)).score) if isinstance(task, DatasetTask) else 1.0
                entry = {"problem": problem.id, "domain": domain, "index": counts[domain], "best_score": best}
                content = {} if problem.confidential else {"prompt": problem.prompt, "row": dict(problem.row)}
                yield entry | to_jsonable_python(content, bytes_mode="base64", inf_nan_mode="null", fallback=_plain)
            counts[domain] += 1


def with_local_copies(tasks: Mapping[str, Task], data: Path, split: Split) -> dict[str, Task]:
    """Points each task that was given no rows for the split at its subfolder, where it has one."""
    located = {
        label: _pointed_at(task, folder, split)
        for label, task in tasks.items()
        if isinstance(task, DatasetTask) and getattr(task, split) is None and not _is_told_to_generate(task)
        for folder in (data / domain_of(task.name), data / label)
        if folder.is_dir()
    }
    if not located:
        raise EtudeError(f"data would do nothing: {data} has no subfolder for a task that still needs rows.")
    return {**tasks, **located}


def load(
    tasks: Mapping[str, Task], split: Split, limit: int | None, several: bool, display: Display
) -> dict[str, EvaluationSet]:
    """The tasks that have rows in the split. One error names every task that cannot load."""
    eval_sets, faults, kind = {}, {}, ADJECTIVES[split]
    for label, task in tasks.items():
        try:
            task.check()
            problems = task.problems(split)
        except EtudeError as error:
            if not several:
                raise
            faults[label] = re.sub(r"(?<!\S)task\.(?=\w)", f"tasks.{label}.", str(error))
            continue
        if problems:
            eval_sets[label] = EvaluationSet(task, problems, heldout.choose(problems, limit))
            display.note(f"{label}: {len(eval_sets[label].problems)} of {counted(len(problems), f'{kind} problem')}")
    if faults:
        lines = [f"{label}: {fault}" for label, fault in faults.items()]
        remedy = f"To go on without, add: {' '.join(f'tasks.{label}=false' for label in faults)}"
        heading = f"{len(faults)} of {counted(len(tasks), 'task')} cannot be evaluated."
        raise EtudeError("\n".join([heading, *lines, remedy]))
    if not eval_sets:
        setting = f"tasks.{next(iter(tasks))}.{split}" if several else f"task.{split}"
        raise EtudeError(f"There are no {kind} rows in {', '.join(tasks)}. Give some with {setting}.")
    return eval_sets


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _is_told_to_generate(task: Task) -> bool:
    return isinstance(task, PuzzleTask) and task.is_changed("generate")


def _pointed_at(task: DatasetTask, folder: Path, split: Split) -> Task:
    """Training rows too if the folder has them: examples come from those, and some tasks cut one file in two."""
    given = {key: value for key, value in task if key in task.model_fields_set} | {split: folder}
    try:
        both = type(task).parse({"train": folder} | given)
        both.check()
    except EtudeError:
        return type(task).parse(given)
    return both
