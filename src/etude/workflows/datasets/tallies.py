"""Counts the attempts that an evaluation or a run has stored, as rows in open-instruct's columns."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from etude.core.errors import EtudeError
from etude.curricula.maps import OWN_ID
from etude.runs.evaluation import EvaluationFolder
from etude.runs.logs import Record
from etude.runs.run import RunFolder


def tallies_in(folder: Path, first_step: int) -> Iterator[Record] | None:
    """A row for each problem, or None if the folder is neither kind. Of a run, it counts the training rollouts."""
    if (run := RunFolder(folder)).exists:
        metrics = list(run.metrics)
        if metrics and all(record["pass_rate"] is None for record in metrics):
            raise EtudeError(f"{folder} is a supervised run, which samples nothing. Evaluate it with split=train.")
        steps = [record["step"] for record in metrics if record["step"] >= first_step]
        return _tally((attempt for step in steps for attempt in run.rollouts(step)), run.path.name)
    if (evaluation := EvaluationFolder(folder)).exists and first_step == 1:
        return _evaluated(evaluation)
    return None


def _evaluated(folder: EvaluationFolder) -> Iterator[Record]:
    """Each checkpoint, length and block size counts as a model of its own."""
    name, cells = folder.config()["model"]["name"], folder.cells()
    varied = [key for key in ("step", "max_tokens", "block_size") if len({getattr(cell, key) for cell in cells}) > 1]
    for cell in cells:
        yield from _tally(folder.attempts(cell), name + "".join(f"@{key}-{getattr(cell, key)}" for key in varied))


def _tally(attempts: Iterable[Record], model: str) -> Iterator[Record]:
    """A broken verifier gives no result. A prompt too long for the model is a failure, so that it is seldom drawn."""
    counts: dict[tuple[str, str], list[int]] = {}
    for attempt in attempts:
        own = counts.setdefault((attempt["problem"], attempt["domain"]), [0, 0])
        if attempt["error"] is None:
            own[0] += attempt["correct"]
            own[1] += 1
    for (problem, domain), (passes, tried) in counts.items():
        yield {OWN_ID: problem, "dataset": domain, "generator_model": model, "pass_count": passes, "num_samples": tried}
