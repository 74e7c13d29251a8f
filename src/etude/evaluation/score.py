"""Judges completions that were made elsewhere, with the verifiers that training uses."""

import asyncio
import functools
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from etude.core.environment import EpisodeResult
from etude.core.errors import EtudeError
from etude.core.outcomes import Outcomes
from etude.core.records import Problem, Success, Verdict
from etude.core.threads import ordinarily
from etude.data.cells import ROW_FAULTS, bad_row
from etude.data.rows import PlacedRow
from etude.tasks.dataset import DatasetTask
from etude.tasks.named.mix import Mix
from etude.tasks.task import Task

_KINDS = {"task": (str | Mapping, "a name or a table"), "row": (Mapping, "an object"), "completion": (str, "text")}
_AHEAD = 64  # cases per job that may be judged while a slow one holds the output back


def score(cases: Iterable[PlacedRow], jobs: int | None = None) -> Iterator[Verdict]:
    """A verdict for each case of `task`, `row` and `completion`, in order. A bad case raises when its turn comes."""
    jobs = jobs or os.cpu_count() or 1
    pending: deque[AsyncResult[list[Verdict]]] = deque()
    with ThreadPool(jobs) as pool:  # Unlike an executor, it does not make Ctrl-C wait for a verifier that hangs.
        try:
            for group in _groups(cases):
                pending.append(pool.apply_async(ordinarily, [functools.partial(_judge, *group)]))
                while pending and (pending[0].ready() or len(pending) > _AHEAD * jobs):
                    yield from pending.popleft().get()
        except EtudeError:
            yield from (verdict for result in pending for verdict in result.get())
            raise
        yield from (verdict for result in pending for verdict in result.get())


def labelled_verdicts(cases: Iterable[PlacedRow], jobs: int | None) -> Iterator[tuple[Verdict, bool | None]]:
    """Each case's verdict, and whether it is correct, or None if its task has no pass rate.

    For a bare reward that depends on the task's other rewards, so from the first one on, verdicts wait for the end.
    """
    tasks, outcomes, waiting = deque[str](), Outcomes(), list[tuple[str, Verdict]]()

    def noting_tasks() -> Iterator[PlacedRow]:
        for place, case in cases:
            tasks.append(json.dumps(case.get("task"), default=str))
            yield place, case

    def release() -> Iterator[tuple[Verdict, bool | None]]:
        yield from ((own, own.correct if outcomes.has_pass_rate(task) else None) for task, own in waiting)
        waiting.clear()

    try:
        for verdict in score(noting_tasks(), jobs):
            task = tasks.popleft()
            outcomes.add(task, verdict)
            waiting.append((task, verdict))
            if len(waiting) == 1 and verdict.success is not Success.INFERRED:
                yield from release()
    except EtudeError:  # the lines before a bad case are still printed
        yield from release()
        raise
    yield from release()


def _groups(cases: Iterable[PlacedRow]) -> Iterator[tuple[Task, Problem, list[str]]]:
    """One group for each case. For a reward that takes groups, adjacent cases of one task and row form one."""
    tasks: dict[str, Task] = {}
    group: tuple[Task, Problem, list[str]] | None = None
    try:
        for place, case in cases:
            task = _task_of(case, place, tasks)
            if group and not (group[0] is task and group[1].row == case["row"]):
                yield group
                group = None
            group = group or (task, Problem(place, task.name, "", case["row"]), [])
            group[2].append(case["completion"])
            if not task.takes_groups:
                yield group
                group = None
    except EtudeError:
        yield from filter(None, [group])
        raise
    yield from filter(None, [group])


def _judge(task: Task, problem: Problem, completions: list[str]) -> list[Verdict]:
    if not task.takes_groups:
        return [task.judge(problem, completion) for completion in completions]
    results = [EpisodeResult(completion, (), task.judge_reply(problem, completion)) for completion in completions]
    try:
        return asyncio.run(task.judge_group(problem, results))
    except ROW_FAULTS as error:  # The row has not been through the checks of loading.
        return [Verdict.broken(str(bad_row(problem.id, problem.row, error)))] * len(results)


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
