"""Evaluates a model, or a run's checkpoints, on one split of some tasks. Every attempt is kept, and none made twice."""

import gc
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

from etude.core.errors import EtudeError
from etude.models.hardware import choose_device, choose_dtype
from etude.models.identity import model_fingerprint
from etude.report.accuracy import accuracy_by_cell
from etude.report.table import describe
from etude.report.terminal import Display
from etude.runs.evaluation import Cell, EvaluationFolder
from etude.runs.logs import Record
from etude.runs.user_code import code_digests
from etude.tasks.overlap import fingerprint, overlap
from etude.tasks.problems import digest, domain_of
from etude.workflows.evaluation import suite
from etude.workflows.evaluation.own_task import training_rows
from etude.workflows.evaluation.resolving import Subject
from etude.workflows.evaluation.settings import EvaluationSettings
from etude.workflows.evaluation.sitting import Sitting
from etude.workflows.evaluation.suite import Exam
from etude.workflows.interruption import Interruption
from etude.workflows.processes import join_world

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


def carry_out(
    settings: EvaluationSettings, subject: Subject, out: str | Path | None, *, retry: bool, quiet: bool = False
) -> Results:
    """Without `out`, the folder is named after all that shapes the attempts, so only the same evaluation finds it."""
    world = join_world(settings.model.device)
    display, are_several = Display(quiet or not world.is_leader), bool(settings.tasks)
    settings = _spelt_out(settings)
    if out:
        world.lead(lambda: EvaluationFolder(out).check(settings))
        settings = EvaluationFolder(out).as_begun(settings)
    tasks, fixed = settings.tasks, _fixed(settings.to_table())
    exams = suite.load(tasks, settings.split, settings.problems, are_several, display)
    leaks = _leaks(subject, exams, display) if settings.split == "test" else None
    fingerprints = {f"the rows of {label}": fingerprint(exam.split) for label, exam in exams.items()}
    fingerprints |= world.lead(lambda: code_digests([tasks, settings.blocks]))
    weights = {step: model_fingerprint(name) for step, name in subject.models.items() if not settings.endpoint}
    # A run's checkpoints share a folder, so that later ones can join those already evaluated.
    folder = EvaluationFolder(out or _default_folder(fixed, fingerprints, weights.get(None)))
    fingerprints |= {"the weights" + ("" if step is None else f" of step {step}"): own for step, own in weights.items()}

    with ExitStack() as stack:
        world.lead(lambda: stack.enter_context(folder.claim(settings)))
        stack.enter_context(display)
        world.lead(lambda: folder.check_data(fingerprints))
        display.note(f"Attempts are kept in {folder.path}")
        sitting = Sitting(settings, exams, folder, fixed, fingerprints, retry, display, Interruption(world))
        for step, name in subject.models.items():
            sitting.attempt_with(step, name)
            gc.collect()  # frees this model before the next loads
        cells = [cell for step in subject.models for cell in sitting.cells(step)]
        rows = world.lead(lambda: list(_rows(cells, exams, folder, subject, leaks)))
        results = Results(folder.path, fixed, rows, [label for label in tasks if label not in exams], cells)
        world.lead(lambda: folder.write_results(results.to_dict()))
    if all(row["score"] is None for row in rows):
        first = next(results.attempts())
        what = "Every episode crashed" if first["finish"] == "crashed" else "The verifier broke on every attempt"
        raise EtudeError(f"{what}. The first: {first['error']}\nMend the cause, and add --retry.")
    return results


def _spelt_out(settings: EvaluationSettings) -> EvaluationSettings:
    """With each task under its label and its rows found, and with the precision that `auto` stands for here."""
    model = settings.model
    if not settings.endpoint:
        dtype = choose_dtype(model.dtype, choose_device(model.device))
        model = model.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
    return settings.model_copy(update={"model": model, "task": None, "tasks": settings.labelled_tasks(), "data": None})


def _fixed(table: Record, prefix: str = "") -> Record:
    """What all of a folder's attempts share. It leaves out what varies by cell, and what only changes the speed."""
    return {
        key: _fixed(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in table.items()
        if not EvaluationFolder.is_free(prefix + key)
    }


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
    cells: list[Cell],
    exams: Mapping[str, Exam],
    folder: EvaluationFolder,
    subject: Subject,
    leaks: Mapping[str, Counter[str]] | None,
) -> Iterator[Record]:
    for cell, domains in accuracy_by_cell(folder, cells).items():
        own = domain_of(exams[cell.task].task.name)
        for figures in domains:
            domain = figures["task"]
            task = cell.task if domain == own else domain if cell.task == own else f"{cell.task}/{domain}"
            leaked = None if leaks is None else leaks[cell.task][domain]
            yield {"model": subject.models[cell.step], **asdict(cell), **figures, "task": task, "overlap": leaked}
