"""The report: one HTML file that holds its data, within a bounded size, its script and its chart library."""

import base64
import hashlib
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from etude.core.errors import EtudeError
from etude.core.settings import flatten
from etude.core.wording import counted
from etude.report.accuracy import accuracy_by_cell
from etude.report.comparison import Comparison
from etude.report.curves import held_out_curves, training_curves
from etude.report.diagnosis import TITLES, WINDOW, Diagnosis, Fault
from etude.report.excerpts import Source, as_json, excerpts
from etude.report.headline import lacks_pass_rate, share_of
from etude.report.history import Period, describe_change, pass_rates_in, periods_of
from etude.report.learning import ScoreChange, is_it_learning
from etude.report.measures import domain_key
from etude.report.subjects import Subject, find_subjects, stages_of
from etude.runs import atomic
from etude.runs.evaluation import EvaluationFolder
from etude.runs.logs import Record
from etude.runs.run import RunFolder
from etude.runs.sweep import SweepFolder

_SCRIPTS = ("elements", "charts", "curves", "overview", "attempts", "browser", "page")
ROLLOUT_BYTES = 9_000_000
CURVE_NUMBERS = 400_000
MOST_RUNS = 200
MOST_TRAINING_STEPS, MOST_EVALUATIONS, MOST_CELLS = 200, 12, 200
_LONGEST_SETTING = 400


def write_report(paths: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None = None) -> Path:
    """Writes the page of these runs, evaluations or sweeps. One folder's goes into it, and several's go here."""
    folders = [Path(path).expanduser() for path in paths]
    target = Path(out or (folders[0] if len(folders) == 1 else Path()) / "report.html").expanduser().absolute()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise EtudeError(f"--out must name a file that ends in .html, not {target}.")
    page = _render(as_json(gather(folders)))
    try:
        atomic.write_text(target, page)
    except OSError as error:
        raise EtudeError(f"{target} cannot be written: {error.strerror}. Choose another --out.") from error
    return target


def _render(contents: str) -> str:
    scripts = {
        "plotly": get_plotlyjs(),
        "script": "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)]),
    }
    # The browser then runs these two scripts and no other, whatever the data holds.
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    hashes = " ".join(f"'sha256-{digest}'" for digest in digests)
    template = Template(_asset("page.html"))
    return template.substitute(scripts, script_hashes=hashes, style=_asset("style.css"), contents=contents)


def _asset(name: str) -> str:
    return (files("etude.report") / "assets" / name).read_text(encoding="utf-8")


def gather(paths: Sequence[Path]) -> Record:
    """All that the page shows, as plain data. The runs and evaluations at these paths share its room equally."""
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
    lines = [
        {
            "labels": line.labels,
            "figures": line.figures,
            "texts": {title: figure.texts(title) for title, figure in line.figures.items()},
            "seeds": line.seeds,
        }
        for line in table.lines
    ]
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


def _evaluated_afterwards(folder: EvaluationFolder) -> tuple[list[Record], dict[int, list[Source]]]:
    """The records of a sweep's evaluation of the run, and each step's attempts."""
    cells = folder.cells()
    alike = [cell for cell in cells if (cell.max_tokens, cell.block_size) == (cells[0].max_tokens, cells[0].block_size)]
    evals, sources = [], defaultdict[int, list[Source]](list)
    for cell, domains in accuracy_by_cell(folder, alike).items():
        evals += [{"step": cell.step, **figures} for figures in domains]
        sources[cell.step or 0].append(Source(str(cell), folder.attempts(cell), unrated=_unrated(domains)))
    return evals, sources


def _evaluated(run: RunFolder, evals: Sequence[Record]) -> dict[int, list[Source]]:
    steps = itertools.groupby(evals, lambda record: record["step"])
    return {step: [Source(f"step {step}", run.eval_attempts(step), unrated=_unrated(own))] for step, own in steps}


def _unrated(records: Iterable[Record]) -> set[str]:
    return {domain_key(record["task"]) for record in records if lacks_pass_rate(record)}


def _trained(run: RunFolder, step: Record) -> Source:
    unrated = {domain for domain, rate in pass_rates_in(step).items() if rate is None}
    return Source(f"step {step['step']}", run.rollouts(step["step"]), bool(step.get("verifier_errors")), unrated)


def _run(run: RunFolder, afterwards: EvaluationFolder | None, config: Record, among: int) -> Record:
    periods = periods_of(run)
    steps = [step for period in periods for step in period.steps]
    evals = [record for period in periods for record in period.evals]
    step, start, compared = steps[-1]["step"] if steps else 0, periods[-1].start, periods[-1].evals
    evaluated = _evaluated(run, compared)  # the page sets two evaluations of a problem side by side
    if afterwards and not evals:
        evals, evaluated = _evaluated_afterwards(afterwards)
        start, compared = 0, evals
    learning = is_it_learning(compared, lambda own: (each for source in evaluated[own] for each in source.log), start)
    trained = {domain for own in steps for domain in pass_rates_in(own)}

    room = ROLLOUT_BYTES // among
    held = [source for sources in evaluated.values() for source in sources]
    training = [_trained(run, own) for own in steps if own["reward"] is not None]  # SFT has no rollouts of its own
    held_room = room // 3 if training else room
    return {
        "step": step,
        "facts": _facts(config, step),
        "learning": {
            "answer": learning.answer,
            "headline": learning.headline,
            "sentence": learning.sentence,
            "figure": learning.figure.name,
            "overall": learning.overall and _change(learning.overall),
            "domains": list(map(_change, learning.domains)),
        },
        "earlier": [line for stage in stages_of(run) if (line := _stage_line(stage))],
        "changes": [
            {"step": change["step"], "affects_scores": change["affects_scores"], "text": describe_change(change)}
            for period in periods
            for change in period.changes
        ],
        "faults": [asdict(fault) | {"title": TITLES[fault.name]} for fault in _faults(periods, config["steps"])],
        "is_diagnosed": len(steps) >= min(WINDOW, config["steps"]),
        "domains": sorted(trained | {domain_key(record["task"]) for record in evals}),
        "curves": training_curves(steps, CURVE_NUMBERS * 3 // 4 // among),
        "held_out": held_out_curves(evals, learning.figure, CURVE_NUMBERS // 4 // among),
        "training": excerpts(training, "draw", room - held_room * bool(held), MOST_TRAINING_STEPS),
        "held": excerpts(held, "problem", held_room, MOST_EVALUATIONS),
    }


def _faults(periods: Sequence[Period], steps: int) -> Iterable[Fault]:
    """Each period is diagnosed by itself, and a fault that several have is listed once."""
    faults: dict[str, Fault] = {}
    for period in periods:
        for name, fault in Diagnosis.of(period.steps, steps).faults.items():
            faults[name] = replace(fault, first_step=faults.get(name, fault).first_step)
    return faults.values()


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
    learning = is_it_learning(periods_of(stage)[-1].evals, stage.eval_attempts)
    if change := learning.overall:
        before, after = map(learning.figure.text, (change.before, change.after))
        return f"Before that, the stage {stage.path.name} took {learning.figure.name} from {before} to {after}."
    return None


def _change(change: ScoreChange) -> Record:
    return asdict(change) | {"answer": change.answer}


def _evaluation(folder: EvaluationFolder, config: Record, among: int) -> Record:
    """The figures come from the attempts, so an evaluation that is still going has some too."""
    cells = sorted(folder.cells(), key=lambda cell: (cell.task, cell.step or 0, cell.max_tokens, cell.block_size or 0))
    results, sources = [], []
    for cell, domains in accuracy_by_cell(folder, cells).items():
        for figures in domains:
            task = cell.task + f"/{figures['task']}" * (len(domains) > 1)
            results.append(asdict(cell) | figures | {"task": task, "broken": share_of("verifier_errors", [figures])})
        sources.append(Source(str(cell), folder.attempts(cell), unrated=_unrated(domains)))
    return {
        "facts": [
            ("model", _short(config["model"]["name"])),
            ("split", config["split"]),
            ("temperature", f"{config['sampling']['temperature']:g}"),
            ("attempts at a problem", str(config["samples"])),
        ],
        "results": results,
        "notes": _overlaps(folder),
        "held": excerpts(sources, "problem", ROLLOUT_BYTES // among, MOST_CELLS),
    }


def _overlaps(folder: EvaluationFolder) -> list[str]:
    """Notes on held-out problems seen in training, from `results.json`, since the training rows are not stored."""
    with suppress(OSError, ValueError):
        rows = json.loads((folder.path / "results.json").read_bytes())["results"]
        leaks = {row["task"]: row["overlap"] for row in rows if row["overlap"]}
        return [f"The run's training rows hold {counted(count, 'problem')} of {task}." for task, count in leaks.items()]
    return []


def _short(name: str) -> str:
    """The last two parts of a path. Any other name stays whole."""
    return "/".join(Path(name).parts[-2:]) if name.startswith("/") else name


def _setting(value: object) -> str:
    text = value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}…"
