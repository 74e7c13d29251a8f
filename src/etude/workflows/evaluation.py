"""Evaluates a model, or a run's checkpoints, on one split of some tasks. Every attempt is kept, and none made twice."""

import functools
import gc
import itertools
import re
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from etude.blocks.named.fixed import Fixed
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.records import Problem
from etude.episodes.chat import ChatEpisodes
from etude.episodes.episodes import Episodes
from etude.models.hardware import choose_device, choose_dtype
from etude.models.identity import model_fingerprint
from etude.models.loading import denoises, load_policy
from etude.report.accuracy import accuracy_by_domain
from etude.report.table import describe
from etude.report.terminal import Display
from etude.runs import atomic
from etude.runs.evaluation import Cell, EvaluationFolder
from etude.runs.logs import Log, Record
from etude.tasks.overlap import overlap
from etude.tasks.problems import Problems, digest, domain_of
from etude.workflows import heldout, suite
from etude.workflows.evaluation_settings import EvaluationSettings, Subject, resolve
from etude.workflows.interruption import Interrupted, Interruption
from etude.workflows.own_task import training_rows
from etude.workflows.pairing import local_episodes, refuse_unless_diffusion
from etude.workflows.planning import learnt_planner
from etude.workflows.processes import join_world
from etude.workflows.remote_evaluation import chat_episodes
from etude.workflows.suite import Exam

EVALS = Path("evals")


@dataclass(frozen=True)
class Results:
    """Printing it gives the table."""

    path: Path
    settings: Record = field(repr=False)
    rows: list[Record]
    """The figures for each checkpoint, length, block size and domain."""
    skipped: list[str]
    """The tasks that have no rows in the split."""
    cells: list[Cell] = field(repr=False)

    def __str__(self) -> str:
        return describe(self.settings, self.rows, self.skipped)

    def to_dict(self) -> Record:
        return {"out": str(self.path), "settings": self.settings, "results": self.rows, "skipped": self.skipped}

    def attempts(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(map(EvaluationFolder(self.path).attempts, self.cells))


def evaluate(
    model: str | Path,
    /,
    *,
    config: str | Path | None = None,
    out: str | Path | None = None,
    retry: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Results:
    """Evaluates a hub id, a folder or a run, or resumes the evaluation in `out`.

    Args:
        config: A TOML file of settings.
        out: The evaluation's folder. By default a new one under `evals/`.
        retry: Redo the attempts on which the verifier broke.
        quiet: Show no progress.
        settings: Such as `task="gsm8k"`, `tasks="suite"`, `checkpoint=[0, "best"]` or `sampling={"max_tokens": 64}`.
    """
    resolved, subject = resolve(model, config, settings)
    name = join_world(resolved.model.device).lead(lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
    return carry_out(resolved, subject, out or EVALS / name, retry=retry, quiet=quiet)


def carry_out(
    settings: EvaluationSettings, subject: Subject, out: str | Path | None, *, retry: bool, quiet: bool = False
) -> Results:
    """Without `out`, the folder is named after all that shapes the attempts, so only the same evaluation finds it."""
    world = join_world(settings.model.device)
    display, tasks = Display(quiet or not world.is_leader), settings.labelled_tasks()
    fixed = _fixed_settings(settings) | {"tasks": {label: task.to_table() for label, task in tasks.items()}}
    if out:
        world.lead(lambda: EvaluationFolder(out).check(fixed))
    exams = suite.load(tasks, settings.split, settings.problems, bool(settings.tasks), display)
    leaks = _leaks(subject, exams, display) if settings.split == "test" else None
    fingerprints = {key: value for label, exam in exams.items() for key, value in exam.fingerprints(label).items()}
    weights = {step: model_fingerprint(name) for step, name in subject.models.items() if not settings.endpoint}
    # A run's checkpoints share a folder, so that later ones can join those already evaluated.
    folder = EvaluationFolder(out or _default_folder(fixed, fingerprints, weights.get(None)))
    fingerprints |= {"the weights" + ("" if step is None else f" of step {step}"): own for step, own in weights.items()}

    with ExitStack() as stack:
        world.lead(lambda: stack.enter_context(folder.claim(fixed)))
        stack.enter_context(display)
        world.lead(lambda: folder.check_data(fingerprints))
        display.note(f"Attempts are kept in {folder.path}")
        sitting = _Sitting(settings, exams, folder, fixed, fingerprints, retry, display, Interruption(world))
        for step, name in subject.models.items():
            sitting.attempt_with(step, name)
            gc.collect()  # frees this model before the next loads
        cells = [cell for step in subject.models for cell in sitting.cells(step)]
        rows = world.lead(
            lambda: [row for cell in cells for row in _rows(cell, exams[cell.task], folder, subject, leaks)]
        )
        results = Results(folder.path, fixed, rows, [label for label in tasks if label not in exams], cells)
        world.lead(lambda: folder.write_results(results.to_dict()))
    if all(row["pass@1"] is None for row in rows):
        cause = next(results.attempts())["error"]
        raise EtudeError(f"The verifier broke on every attempt. The first: {cause}\nMend the cause, and add --retry.")
    return results


@dataclass
class _Sitting:
    """Makes the attempts that the folder lacks."""

    settings: EvaluationSettings
    exams: Mapping[str, Exam]
    folder: EvaluationFolder
    fixed: Record
    fingerprints: Mapping[str, str]
    retry: bool
    display: Display
    interruption: Interruption

    def cells(self, step: int | None) -> dict[Cell, Decoding]:
        choices = itertools.product(self.settings.decodings(), self.exams, self.settings.schedules())
        return {Cell(step, decoding.max_tokens, label, size): decoding for decoding, label, size in choices}

    def attempt_with(self, step: int | None, name: str) -> None:
        pending = {cell: decoding for cell, decoding in self.cells(step).items() if self._remaining(cell)[0]}
        if not pending:
            return
        by_size = {} if self.settings.endpoint else self._open(name)
        self.interruption.world.lead(self._begin)
        try:
            for cell, decoding in pending.items():
                task = self.exams[cell.task].task
                episodes = (
                    replace(by_size[cell.block_size], task=task) if by_size else chat_episodes(self.settings, task)
                )
                self.interruption.run(self._fill(cell, decoding, episodes, name))
        except Interrupted:
            self.display.note(f"Finished attempts are in {self.folder.path}. The same command resumes.")
            raise

    def _begin(self) -> None:
        self.folder.begin(self.fixed, self.fingerprints)
        for label, exam in self.exams.items():
            if self.settings.split == "train" and not (manifest := self.folder.manifest(label).path).exists():
                with atomic.replacing(manifest) as draft:
                    Log(draft).append(exam.manifest(label))

    def _open(self, name: str) -> dict[int | None, Episodes]:
        """Loads a model, and gives its episodes for each of the block sizes."""
        settings, schedules = self.settings, self.settings.schedules()
        model = settings.model.model_copy(update={"name": name})
        refuse_unless_diffusion(denoises(model), settings.sampling, next(iter(schedules.values())))
        self.display.note(f"Loading {name}")
        policy = load_policy(model)
        first_task = next(iter(self.exams.values())).task
        episodes = local_episodes(first_task, policy, settings.sampling, Fixed(), settings.sampler_batch)
        return {
            size: replace(episodes, planner=learnt_planner(schedule, policy, name, self.display.warn))
            for size, schedule in schedules.items()
        }

    async def _fill(self, cell: Cell, decoding: Decoding, episodes: Episodes | ChatEpisodes, name: str) -> None:
        settings, log, world = self.settings, self.folder.attempts(cell), self.interruption.world
        world.lead(lambda: log.keep(self._stands))  # also drops a line that a crash left torn
        problems, made = self._remaining(cell)
        total = len(self.exams[cell.task].problems) * settings.samples
        done = before = sum(map(len, made.values()))
        started, has_warned = time.perf_counter(), False
        self.display.advance(f"{cell}:", done, total, None, {})
        waves = heldout.attempt_all(
            episodes, problems, decoding, settings.samples, settings.seed, 4 * settings.sampler_batch, self.interruption
        )
        async for wave in waves:
            new = [attempt for attempt in wave if attempt["sample"] not in made.get(attempt["problem"], ())]
            world.lead(functools.partial(log.append, [{"model": name, **asdict(cell), **attempt} for attempt in new]))
            done += len(new)
            self.display.advance(f"{cell}:", done, total, (time.perf_counter() - started) / (done - before), {})
            if not has_warned and (errors := [attempt["error"] for attempt in new if attempt["error"] is not None]):
                self.display.warn(f"{cell}: the verifier broke: {errors[0]}")
                has_warned = True

    def _stands(self, attempt: Record) -> bool:
        return not self.retry or attempt["error"] is None

    def _made(self, cell: Cell) -> Mapping[str, set[int]]:
        made = defaultdict[str, set[int]](set)
        for attempt in filter(self._stands, self.folder.attempts(cell)):
            made[attempt["problem"]].add(attempt["sample"])
        return made

    def _remaining(self, cell: Cell) -> tuple[Sequence[Problem], Mapping[str, set[int]]]:
        """The problems that lack an attempt, and the samples that each problem has."""
        made = self.interruption.world.lead(lambda: self._made(cell))
        problems = Problems.of(self.exams[cell.task].problems)
        lacking = [len(made.get(problem.id, ())) < self.settings.samples for problem in problems]
        return problems.take(np.flatnonzero(lacking)), made


def _fixed_settings(settings: EvaluationSettings) -> Record:
    """What all of a folder's attempts share. It leaves out what varies by cell, and what only changes the speed."""
    table = settings.to_table()
    dtype = choose_dtype(settings.model.dtype, choose_device(settings.model.device))
    table["model"]["dtype"] = str(dtype).removeprefix("torch.")
    if settings.endpoint:
        del table["model"]["dtype"], table["endpoint"]["timeout"], table["endpoint"]["retries"]
    del table["model"]["device"], table["model"]["share_prompts"], table["sampling"]["max_tokens"]
    free = ("checkpoint", "lengths", "block_sizes", "task", "tasks", "data", "sampler_batch")
    return {key: value for key, value in table.items() if key not in free}


def _default_folder(fixed: Record, *fingerprints: object) -> Path:
    labels = list(fixed["tasks"])
    words = f"{Path(fixed['model']['name']).name[:60]}-{labels[0] if len(labels) == 1 else f'{len(labels)}-tasks'}"
    name = re.sub(r"[^\w.-]", "_", words)
    return EVALS / f"{name}-{digest((fixed, fingerprints)) >> 32:08x}"


def _leaks(subject: Subject, exams: Mapping[str, Exam], display: Display) -> dict[str, Counter[str]] | None:
    """For each task and domain, how many of the problems the run trained on. None where that is not known."""
    if subject.run is None:
        return None
    display.note("Reading the run's training rows, to check for overlap.")
    trained = training_rows(subject.run, (exam.task for exam in exams.values()))
    if trained is None:
        display.warn("The run's training rows cannot be read as they were, so overlap with them is not checked.")
        return None
    leaks = {}
    for label, exam in exams.items():
        leaked = set(overlap(trained, exam.split))
        leaks[label] = Counter(problem.domain for problem in exam.problems if problem.id in leaked)
    return leaks


def _rows(
    cell: Cell, exam: Exam, folder: EvaluationFolder, subject: Subject, leaks: Mapping[str, Counter[str]] | None
) -> Iterator[Record]:
    own = domain_of(exam.task.name)
    for figures in accuracy_by_domain(folder.attempts(cell)):
        domain = figures["task"]
        task = cell.task if domain == own else domain if cell.task == own else f"{cell.task}/{domain}"
        leaked = None if leaks is None else leaks[cell.task][domain]
        yield {"model": subject.models[cell.step], **asdict(cell), **figures, "task": task, "overlap": leaked}
