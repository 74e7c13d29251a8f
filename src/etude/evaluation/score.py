"""Judges completions that were made elsewhere, with the verifiers that training uses."""

import asyncio
import functools
import itertools
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import NamedTuple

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
_LAYOUT = 'Each line has "task", "row" and "completion".'
_AHEAD = 64  # cases per job that may be judged while a slow one holds the output back


class _Case(NamedTuple):
    settings: str
    """Its task's, as JSON. Cases with the same settings share a task."""
    task: Task
    problem: Problem
    completion: str


def labelled_verdicts(rows: Iterable[PlacedRow], jobs: int | None = None) -> Iterator[tuple[Verdict, bool | None]]:
    """For each row of `task`, `row` and `completion`: its verdict, and whether it is correct or None for no pass rate.

    Whether a bare reward has a pass rate depends on its task's later rewards, so from the first one on, verdicts wait
    for the end. A bad row raises after the verdicts before it.
    """
    outcomes, waiting, faults = Outcomes(), list[tuple[str, Verdict]](), list[EtudeError]()

    def labelled(settings: str, verdict: Verdict) -> tuple[Verdict, bool | None]:
        return verdict, verdict.correct if outcomes.has_pass_rate(settings) else None

    for settings, verdict in _judged(_cases(rows, faults), jobs or os.cpu_count() or 1):
        outcomes.add(settings, verdict)
        if waiting or verdict.success is Success.INFERRED:
            waiting.append((settings, verdict))
        else:
            yield labelled(settings, verdict)
    yield from itertools.starmap(labelled, waiting)
    if faults:
        raise faults[0]


def _cases(rows: Iterable[PlacedRow], faults: list[EtudeError]) -> Iterator[_Case]:
    """The cases up to the first bad row, whose error goes to `faults`."""
    tasks: dict[str, Task] = {}
    try:
        for place, row in rows:
            for key, (kind, description) in _KINDS.items():
                if not isinstance(row.get(key), kind):
                    raise EtudeError(f'{place}: "{key}" must be {description}. {_LAYOUT}')
            if (settings := json.dumps(row["task"])) not in tasks:
                tasks[settings] = _verifier_of(row["task"], place)
            task = tasks[settings]
            yield _Case(settings, task, Problem(place, task.name, "", row["row"]), row["completion"])
    except EtudeError as error:
        faults.append(error)


def _judged(cases: Iterable[_Case], jobs: int) -> Iterator[tuple[str, Verdict]]:
    """Each case's settings and verdict, in order. Where a reward takes groups, adjacent cases of one row form one."""
    pending: deque[AsyncResult[list[tuple[str, Verdict]]]] = deque()
    with ThreadPool(jobs) as pool:  # Unlike an executor, it does not make Ctrl-C wait for a verifier that hangs.
        for _, group in itertools.groupby(cases, _group_of):
            pending.append(pool.apply_async(ordinarily, [functools.partial(_judge, list(group))]))
            while pending and (pending[0].ready() or len(pending) > _AHEAD * jobs):
                yield from pending.popleft().get()
        yield from (pair for result in pending for pair in result.get())


def _group_of(case: _Case) -> object:
    return (case.settings, case.problem.row) if case.task.takes_groups else object()


def _judge(group: Sequence[_Case]) -> list[tuple[str, Verdict]]:
    settings, task, problem, completion = group[0]
    if not task.takes_groups:
        return [(settings, task.judge(problem, completion))]
    results = [EpisodeResult(case.completion, (), task.judge_reply(problem, case.completion)) for case in group]
    try:
        verdicts = asyncio.run(task.judge_group(problem, results))
    except ROW_FAULTS as error:  # The row has not been through the checks of loading.
        verdicts = [Verdict.broken(str(bad_row(problem.id, problem.row, error)))] * len(results)
    return [(settings, verdict) for verdict in verdicts]


def _verifier_of(table: object, place: str) -> Task:
    try:
        task = Task.parse(table, "task.")
        if isinstance(task, Mix):
            raise EtudeError("a mix has no verifier of its own. Name the row's own task.")
        if isinstance(task, DatasetTask):  # Each case brings its row, so the task needs none of its own.
            task = task.model_copy(update={"train": False, "test": False})
        task.check()
    except EtudeError as error:
        raise EtudeError(f"{place}: {error}") from error
    return task
