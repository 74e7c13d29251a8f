"""Counts the attempts that an evaluation or a run has stored, as rows in open-instruct's columns."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from etude.core.errors import EtudeError
from etude.core.outcomes import Outcomes
from etude.curricula.maps import OWN_ID
from etude.report.accuracy import outcomes_by_task, outcomes_of
from etude.report.history import periods_of
from etude.runs.attempts import verdict_of
from etude.runs.evaluation import EvaluationFolder
from etude.runs.logs import Record
from etude.runs.run import RunFolder

_USER = "A difficulty map"


def tallies_in(folder: Path, first_step: int) -> Iterator[Record] | None:
    """A row for each problem, or None if the folder is neither kind. Of a run, it counts the training rollouts."""
    if (run := RunFolder(folder)).exists:
        return _trained(run, first_step)
    if (evaluation := EvaluationFolder(folder)).exists and first_step == 1:
        return _evaluated(evaluation)
    return None


def _trained(run: RunFolder, first_step: int) -> Iterator[Record]:
    period = periods_of(run)[-1]
    if period.steps and all(record["reward"] is None for record in period.steps):
        raise EtudeError(f"{run.path} is a supervised run, which samples nothing. Evaluate it with split=train.")
    if first_step <= period.start:
        raise EtudeError(f"The scoring of {run.path} changed after step {period.start}. Set first_step above that.")
    outcomes = outcomes_of(run)
    steps = [record["step"] for record in period.steps if record["step"] >= first_step]
    yield from _tally((attempt for step in steps for attempt in run.rollouts(step)), run.path.name, outcomes)
    outcomes.require(_USER, is_final=True)


def _evaluated(folder: EvaluationFolder) -> Iterator[Record]:
    """Each checkpoint, length and block size counts as a model of its own."""
    name, cells = folder.config()["model"]["name"], folder.cells()
    varied = [key for key in ("step", "max_tokens", "block_size") if len({getattr(cell, key) for cell in cells}) > 1]
    by_task = outcomes_by_task(folder)
    for cell in cells:
        model = name + "".join(f"@{key}-{getattr(cell, key)}" for key in varied)
        yield from _tally(folder.attempts(cell), model, by_task[cell.task])
    for outcomes in by_task.values():
        outcomes.require(_USER, is_final=True)


def _tally(attempts: Iterable[Record], model: str, outcomes: Outcomes) -> Iterator[Record]:
    """A broken verifier gives no result. A prompt too long for the model is a failure, so that it is seldom drawn."""
    counts: dict[tuple[str, str], list[int]] = {}
    for attempt in attempts:
        outcomes.add(attempt["domain"], verdict_of(attempt))
        own = counts.setdefault((attempt["problem"], attempt["domain"]), [0, 0])
        if attempt["error"] is None:
            own[0] += attempt["correct"]
            own[1] += 1
    for (problem, domain), (passes, tried) in counts.items():
        yield {OWN_ID: problem, "dataset": domain, "generator_model": model, "pass_count": passes, "num_samples": tried}
