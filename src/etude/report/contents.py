"""All that a page shows, as plain data of a bounded size."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from etude.core.errors import EtudeError
from etude.core.settings import flatten
from etude.core.wording import counted
from etude.report.accuracy import accuracy_by_domain
from etude.report.comparison import Comparison
from etude.report.curves import held_out_curves, training_curves
from etude.report.diagnosis import TITLES, WINDOW, Diagnosis
from etude.report.excerpts import Source, excerpts
from etude.report.learning import Change, is_it_learning
from etude.report.subjects import Subject, find_subjects, stages_of
from etude.runs.evaluation import EvaluationFolder
from etude.runs.logs import Record
from etude.runs.run import RunFolder
from etude.runs.sweep import SweepFolder

ROLLOUT_BYTES = 9_000_000
CURVE_NUMBERS = 400_000
MOST_RUNS = 200
MOST_TRAINING_STEPS, MOST_EVALUATIONS, MOST_CELLS = 200, 12, 200
_LONGEST_SETTING = 400


def gather(paths: Sequence[Path]) -> Record:
    """The runs, evaluations and sweeps at these paths share the page's room equally."""
    title, subjects, sweeps = find_subjects(paths)
    shown = subjects[:MOST_RUNS]
    return {
        "title": title,
        "version": version("etude"),
        "written": time.strftime("%Y-%m-%d at %H:%M %Z"),
        "sweeps": [_sweep(name, sweep) for name, sweep in sweeps.items()],
        "runs": [_describe(subject, len(shown)) for subject in shown],
        "left_out": len(subjects) - len(shown),
    }


def _sweep(name: str, sweep: SweepFolder) -> Record:
    table = Comparison.of(sweep.outcomes())
    lines = [{"labels": line.labels, "figures": line.figures, "seeds": line.seeds} for line in table.lines]
    return {"name": name, "columns": table.columns, "lines": lines, "notes": table.notes}


def _describe(subject: Subject, among: int) -> Record:
    folder = subject.folder
    config = folder.config()
    settings = {key: _setting(value) for key, value in flatten(config).items() if value not in ({}, [])}
    try:
        if isinstance(folder, RunFolder):
            own = _run(folder, subject.afterwards, config, among)
        else:
            own = _evaluation(folder, config, among)
    except (LookupError, TypeError) as error:
        raise EtudeError(
            f"{folder.path} holds a log or a setting that etude did not write ({error!r}). Restore it."
        ) from error
    return {"name": subject.name, "is_stage": subject.is_stage, "settings": settings, **own}


def _held_out(run: RunFolder, afterwards: EvaluationFolder | None) -> tuple[list[Record], dict[int, list[Source]]]:
    """The records of the run's evaluations, and each step's attempts."""
    evals, sources = list(run.evals), defaultdict[int, list[Source]](list)
    for step in dict.fromkeys(record["step"] for record in evals):
        sources[step].append(Source(f"step {step}", run.eval_attempts(step)))
    cells = afterwards.cells() if afterwards and not evals else []
    for cell in cells:
        if afterwards and (cell.max_tokens, cell.block_size) == (cells[0].max_tokens, cells[0].block_size):
            evals += [{"step": cell.step, **figures} for figures in accuracy_by_domain(afterwards.attempts(cell))]
            sources[cell.step or 0].append(Source(str(cell), afterwards.attempts(cell)))
    return evals, sources


def _run(run: RunFolder, afterwards: EvaluationFolder | None, config: Record, among: int) -> Record:
    steps, (evals, evaluated) = list(run.metrics), _held_out(run, afterwards)
    step = steps[-1]["step"] if steps else 0
    learning = is_it_learning(evals, lambda own: (attempt for source in evaluated[own] for attempt in source.log))
    faults = Diagnosis.of(steps, config["steps"]).faults.values()
    curves = training_curves(steps, CURVE_NUMBERS * 3 // 4 // among)
    trained = {key.removesuffix("/pass_rate") for key in curves["figures"] if key.endswith("/pass_rate")}

    room = ROLLOUT_BYTES // among
    held = [source for sources in evaluated.values() for source in sources]
    training = [
        Source(f"step {own['step']}", run.rollouts(own["step"]), bool(own.get("verifier_errors")))
        for own in steps
        if own["pass_rate"] is not None  # SFT has no rollouts of its own
    ]
    held_room = room // 3 if training else room
    return {
        "step": step,
        "facts": _facts(config, step),
        "learning": {
            "answer": learning.answer,
            "headline": learning.headline,
            "sentence": learning.sentence,
            "overall": learning.overall and _change(learning.overall),
            "domains": list(map(_change, learning.domains)),
        },
        "earlier": [line for stage in stages_of(run) if (line := _stage_line(stage))],
        "faults": [asdict(fault) | {"title": TITLES[fault.name]} for fault in faults],
        "is_diagnosed": len(steps) >= min(WINDOW, config["steps"]),
        "domains": sorted(trained | {record["task"] for record in evals}),
        "curves": curves,
        "held_out": held_out_curves(evals, CURVE_NUMBERS // 4 // among),
        "training": excerpts(training, "draw", room - held_room * bool(held), MOST_TRAINING_STEPS),
        "held": excerpts(held, "problem", held_room, MOST_EVALUATIONS),
    }


def _facts(config: Record, step: int) -> list[tuple[str, str]]:
    names = {key: _short(config[key]["name"]) for key in ("task", "objective", "curriculum", "blocks")}
    usual, size = {"curriculum": "shuffle", "blocks": "fixed"}, config["group_size"]
    prompts = counted(config["prompts_per_step"], "prompt")
    return [
        ("model", _short(config["model"]["name"]) or "from random weights"),
        *((key, name) for key, name in names.items() if name != usual.get(key)),
        ("steps", f"{step:,}" + f" of {config['steps']:,} so far" * (step < config["steps"])),
        ("a step", prompts + f" \N{MULTIPLICATION SIGN} {size} rollouts" * (size > 1)),
    ]


def _stage_line(stage: RunFolder) -> str | None:
    if change := is_it_learning(list(stage.evals), stage.eval_attempts).overall:
        return f"Before that, the stage {stage.path.name} took it from {change.before:.1%} to {change.after:.1%}."
    return None


def _change(change: Change) -> Record:
    return asdict(change) | {"answer": change.answer}


def _evaluation(folder: EvaluationFolder, config: Record, among: int) -> Record:
    """The figures come from the attempts, so an evaluation that is still going has some too."""
    cells = sorted(folder.cells(), key=lambda cell: (cell.task, cell.step or 0, cell.max_tokens, cell.block_size or 0))
    results = []
    for cell in cells:
        domains = accuracy_by_domain(folder.attempts(cell))
        results += [
            asdict(cell) | figures | {"task": cell.task + f"/{figures['task']}" * (len(domains) > 1)}
            for figures in domains
        ]
    sources = [Source(str(cell), folder.attempts(cell)) for cell in cells]
    return {
        "facts": [
            ("model", _short(config["model"]["name"])),
            ("split", config.get("split", "test")),
            ("temperature", f"{config['sampling']['temperature']:g}"),
            ("attempts at a problem", str(config["samples"])),
        ],
        "results": results,
        "notes": _overlaps(folder),
        "held": excerpts(sources, "problem", ROLLOUT_BYTES // among, MOST_CELLS),
    }


def _overlaps(folder: EvaluationFolder) -> list[str]:
    """Only the command that finished the evaluation had the training rows at hand."""
    with suppress(OSError, ValueError):
        rows = json.loads((folder.path / "results.json").read_bytes())["results"]
        leaks = {row["task"]: row["overlap"] for row in rows if row["overlap"]}
        return [f"The run's training rows hold {counted(count, 'problem')} of {task}." for task, count in leaks.items()]
    return []


def _short(name: str) -> str:
    """The end of a path, which is the part that says something."""
    return "/".join(Path(name).parts[-2:]) if name.startswith("/") else name


def _setting(value: object) -> str:
    text = value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}…"
