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
from etude.evaluate import suite
from etude.evaluate.evaluator import Evaluator
from etude.evaluate.resolving import Subject, training_rows
from etude.evaluate.settings import EvaluationSettings
from etude.evaluate.suite import EvaluationSet
from etude.launch.interruption import Interruption
from etude.launch.processes import join_process_group
from etude.models.hardware import choose_device, choose_dtype
from etude.models.source import model_fingerprint
from etude.report.accuracy import accuracy_by_cell
from etude.report.table import describe
from etude.report.terminal import Display
from etude.runs.evaluation import Cell, EvaluationFolder
from etude.runs.logs import Record
from etude.runs.user_code import code_digests
from etude.tasks.problems import digest, domain_of, fingerprint, overlap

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


def run_evaluation(
    settings: EvaluationSettings, subject: Subject, out: str | Path | None, *, retry: bool, quiet: bool = False
) -> Results:
    """Without `out`, the folder is named after all that shapes the attempts, so only the same evaluation finds it."""
    ranks = join_process_group(settings.model.device)
    display, are_several = Display(quiet or not ranks.is_leader), bool(settings.tasks)
    settings = _spelt_out(settings)
    if out:
        ranks.on_leader(lambda: EvaluationFolder(out).check(settings))
        settings = EvaluationFolder(out).as_begun(settings)
    tasks, fixed = settings.tasks, _fixed(settings.to_table())
    eval_sets = suite.load(tasks, settings.split, settings.problems, are_several, display)
    leaks = _leaks(subject, eval_sets, display) if settings.split == "test" else None
    fingerprints = {f"the rows of {label}": fingerprint(eval_set.split) for label, eval_set in eval_sets.items()}
    fingerprints |= ranks.on_leader(lambda: code_digests([tasks, settings.blocks]))
    weights = {step: model_fingerprint(name) for step, name in subject.models.items() if not settings.endpoint}
    # A run's checkpoints share a folder, so that later ones can join those already evaluated.
    folder = EvaluationFolder(out or _default_folder(fixed, fingerprints, weights.get(None)))
    fingerprints |= {"the weights" + ("" if step is None else f" of step {step}"): own for step, own in weights.items()}

    with ExitStack() as stack:
        ranks.on_leader(lambda: stack.enter_context(folder.claim(settings)))
        stack.enter_context(display)
        ranks.on_leader(lambda: folder.check_data(fingerprints))
        display.note(f"Attempts are kept in {folder.path}")
        evaluator = Evaluator(settings, eval_sets, folder, fixed, fingerprints, retry, display, Interruption(ranks))
        for step, name in subject.models.items():
            evaluator.attempt_with(step, name)
            gc.collect()  # frees this model before the next loads
        cells = [cell for step in subject.models for cell in evaluator.cells(step)]
        rows = ranks.on_leader(lambda: list(_rows(cells, eval_sets, folder, subject, leaks)))
        results = Results(folder.path, fixed, rows, [label for label in tasks if label not in eval_sets], cells)
        ranks.on_leader(lambda: folder.write_results(results.to_dict()))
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


def _leaks(
    subject: Subject, eval_sets: Mapping[str, EvaluationSet], display: Display
) -> dict[str, Counter[str]] | None:
    """For each task and domain, how many of the problems the run trained on. None where that is not known."""
    if subject.run is None:
        return None
    display.note("Reading the run's training rows, to check for overlap.")
    trained = training_rows(subject.run, (eval_set.task for eval_set in eval_sets.values()))
    if trained is None:
        display.warn("The run's training rows cannot be read as they were, so overlap with them is not checked.")
        return None
    leaks = {}
    for label, eval_set in eval_sets.items():
        leaked = set(overlap(trained, eval_set.split))
        leaks[label] = Counter(problem.domain for problem in eval_set.problems if problem.id in leaked)
    return leaks


def _rows(
    cells: list[Cell],
    eval_sets: Mapping[str, EvaluationSet],
    folder: EvaluationFolder,
    subject: Subject,
    leaks: Mapping[str, Counter[str]] | None,
) -> Iterator[Record]:
    for cell, domains in accuracy_by_cell(folder, cells).items():
        own = domain_of(eval_sets[cell.task].task.name)
        for figures in domains:
            domain = figures["task"]
            task = cell.task if domain == own else domain if cell.task == own else f"{cell.task}/{domain}"
            leaked = None if leaks is None else leaks[cell.task][domain]
            yield {"model": subject.models[cell.step], **asdict(cell), **figures, "task": task, "overlap": leaked}
