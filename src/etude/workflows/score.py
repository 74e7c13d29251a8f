"""Judges completions that were made elsewhere, with the verifiers that training uses."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etude.core.errors import EtudeError
from etude.core.records import Problem, Verdict
from etude.core.rows import PlacedRow
from etude.tasks.dataset import DatasetTask
from etude.tasks.named.mix import Mix
from etude.tasks.task import Task

_KINDS = {"task": (str | Mapping, "a name or a table"), "row": (Mapping, "an object"), "completion": (str, "text")}
_AHEAD = 64  # cases per job that may be judged while a slow one holds the output back


def score(cases: Iterable[PlacedRow], jobs: int | None = None) -> Iterator[Verdict]:
    """A verdict for each case of `task`, `row` and `completion`, in order. A bad case raises when its turn comes."""
    jobs = jobs or os.cpu_count() or 1
    tasks: dict[str, Task] = {}
    pending: deque[Future[Verdict]] = deque()
    pool = ThreadPoolExecutor(jobs)
    try:
        try:
            for place, case in cases:
                task = _task_of(case, place, tasks)
                pending.append(pool.submit(task.judge, Problem(place, task.name, "", case["row"]), case["completion"]))
                while pending and (pending[0].done() or len(pending) > _AHEAD * jobs):
                    yield pending.popleft().result()
        except EtudeError:
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def _task_of(case: Mapping[str, Any], place: str, tasks: dict[str, Task]) -> Task:
    for key, (kind, description) in _KINDS.items():
        if not isinstance(case.get(key), kind):
            raise EtudeError(f'{place}: "{key}" must be {description}. Each line has "task", "row" and "completion".')
    key = json.dumps(case["task"])
    if key not in tasks:
        try:
            tasks[key] = _verifier_of(case["task"])
        except EtudeError as error:
            raise EtudeError(f"{place}: {error}") from error
    return tasks[key]


def _verifier_of(table: object) -> Task:
    task = Task.parse(table, "task.")
    if isinstance(task, Mix):
        raise EtudeError("a mix has no verifier of its own. Name the row's own task.")
    if isinstance(task, DatasetTask):  # Each case brings its row, so the task needs none of its own.
        task = task.model_copy(update={"train": False, "test": False})
    task.check()
    return task
