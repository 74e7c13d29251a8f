"""Evaluates a model, or a run's checkpoints, on one split of some tasks. Every attempt is kept, and none made twice."""

import gc
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from etude.config.components import domain_of
from etude.core.errors import EtudeError
from etude.evaluation import suite
from etude.evaluation.evaluator import Evaluator
from etude.evaluation.resolving import Evaluated, training_rows
from etude.evaluation.settings import EvaluationSettings
from etude.evaluation.suite import EvaluationSet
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
from etude.tasks.problems import digest, fingerprint, overlap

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
    settings: EvaluationSettings, evaluated: Evaluated, out: str | Path | None, *, retry: bool, quiet: bool = False
) -> Results:
    """Without `out`, it resumes the folder under `evals/` that has the same settings, rows, code and weights."""
    ranks = join_process_group(settings.model.device)
    display, are_several = Display(quiet or not ranks.is_leader), bool(settings.tasks)
    settings = _with_explicit_settings(settings)
    if settings.servers:
        settings.servers.check()
    if out:
        ranks.on_leader(lambda: EvaluationFolder(out).check(settings))
    eval_sets = suite.load(settings.tasks, settings.split, settings.problems, are_several, display)
    overlaps = _overlap_counts(evaluated, eval_sets, display) if settings.split == "test" else None
    fingerprints = {f"the rows of {label}": fingerprint(eval_set.split) for label, eval_set in eval_sets.items()}
    fingerprints |= ranks.on_leader(lambda: code_digests([settings.tasks, settings.blocks]))
    weights = {step: model_fingerprint(name) for step, name in evaluated.models.items() if not settings.endpoint}
    # A run's checkpoints share a folder, so that later ones can join those already evaluated.
    if None in weights:
        fingerprints["the weights"] = weights.pop(None)
    folder = EvaluationFolder(out or ranks.on_leader(lambda: _default_folder(settings, fingerprints)))
    fingerprints |= {f"the weights of step {step}": own for step, own in weights.items()}
    settings = folder.as_begun(settings)
    eval_sets = {label: replace(eval_set, task=settings.tasks[label]) for label, eval_set in eval_sets.items()}
    stored = _shared_settings(settings.to_table())

    with ExitStack() as stack:
        ranks.on_leader(lambda: stack.enter_context(folder.claim(settings)))
        stack.enter_context(display)
        ranks.on_leader(lambda: folder.check_data(fingerprints))
        display.note(f"Attempts are kept in {folder.path}")
        interruption = Interruption(quiet=not ranks.is_leader)
        evaluator = Evaluator(settings, eval_sets, folder, stored, fingerprints, retry, display, ranks, interruption)
        for step, name in evaluated.models.items():
            evaluator.evaluate(step, name)
            gc.collect()  # frees this model before the next loads
        cells = [cell for step in evaluated.models for cell in evaluator.cells(step)]
        rows = ranks.on_leader(lambda: list(_rows(cells, eval_sets, folder, evaluated, overlaps)))
        skipped = [label for label in settings.tasks if label not in eval_sets]
        results = Results(folder.path, stored, rows, skipped, cells)
        ranks.on_leader(lambda: folder.write_results(results.to_dict()))
    if all(row["score"] is None for row in rows):
        first = next(results.attempts())
        what = "Every episode crashed" if first["finish"] == "crashed" else "The verifier broke on every attempt"
        raise EtudeError(f"{what}. The first: {first['error']}\nMend the cause, and add --retry.")
    return results


def _with_explicit_settings(settings: EvaluationSettings) -> EvaluationSettings:
    """With each task under its label and its rows found, and with the precision that `auto` stands for here."""
    model = settings.model
    if not settings.endpoint:
        dtype = choose_dtype(model.dtype, choose_device(model.device))
        model = model.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
    return settings.model_copy(update={"model": model, "task": None, "tasks": settings.labelled_tasks(), "data": None})


def _shared_settings(table: Record, prefix: str = "") -> Record:
    """What all of a folder's attempts share. It leaves out what varies by cell, and what only changes the speed."""
    return {
        key: _shared_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in table.items()
        if not EvaluationFolder.is_free(prefix + key)
    }


def _default_folder(settings: EvaluationSettings, fingerprints: Mapping[str, str]) -> Path:
    """The folder under `evals/` that this evaluation was begun in, or else a new one.

    Folders are compared, and not only named by digest, since a release that adds a setting changes every digest.
    """
    labels = list(settings.tasks)
    words = f"{Path(settings.model.name).name[:60]}-{labels[0] if len(labels) == 1 else f'{len(labels)}-tasks'}"
    name = re.sub(r"[^\w.-]", "_", words)
    for folder in map(EvaluationFolder, sorted(EVALS.glob(f"{name}-{'[0-9a-f]' * 8}"))):
        with suppress(EtudeError):
            folder.check(settings)
            folder.check_data(fingerprints)
            if folder.has_begun:
                return folder.path
    return EVALS / f"{name}-{digest((_shared_settings(settings.to_table()), fingerprints)) >> 32:08x}"


def _overlap_counts(
    evaluated: Evaluated, eval_sets: Mapping[str, EvaluationSet], display: Display
) -> dict[str, Counter[str]] | None:
    """For each task and domain, how many of the problems the run trained on. None where that is not known."""
    if evaluated.run is None:
        return None
    display.note("Reading the run's training rows, to check for overlap.")
    trained = training_rows(evaluated.run, (eval_set.task for eval_set in eval_sets.values()))
    if trained is None:
        display.warn("The run's training rows cannot be read as they were, so overlap with them is not checked.")
        return None
    overlaps = {}
    for label, eval_set in eval_sets.items():
        leaked = set(overlap(trained, eval_set.split))
        overlaps[label] = Counter(problem.domain for problem in eval_set.problems if problem.id in leaked)
    return overlaps


def _rows(
    cells: list[Cell],
    eval_sets: Mapping[str, EvaluationSet],
    folder: EvaluationFolder,
    evaluated: Evaluated,
    overlaps: Mapping[str, Counter[str]] | None,
) -> Iterator[Record]:
    for cell, domains in accuracy_by_cell(folder, cells).items():
        own = domain_of(eval_sets[cell.task].task.name)
        for figures in domains:
            domain = figures["task"]
            task = cell.task if domain == own else domain if cell.task == own else f"{cell.task}/{domain}"
            leaked = None if overlaps is None else overlaps[cell.task][domain]
            yield {"model": evaluated.models[cell.step], **asdict(cell), **figures, "task": task, "overlap": leaked}
