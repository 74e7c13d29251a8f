"""A sweep's learning curves: a line for each setting, with its seeds taken together."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from etude.core.sequences import batched
from etude.core.wording import counted
from etude.report.headline import lacks_pass_rate
from etude.report.svg import COLOURS, Chart, Point, Section, draw
from etude.runs.run import RunFolder
from etude.runs.sweep import GridCell, SweepFolder

MOST_SETTINGS = 200
"""Each task of a Slurm array draws the curves again, so the logs that are read must stay few."""
MOST_POINTS = 100

_Curve = dict[int, float]


def charts_of(folder: SweepFolder, cells: Sequence[GridCell]) -> str | None:
    """The cells' curves as SVG, or None if none trained. Tasks are drawn apart, since their rewards do not compare."""
    varied = {axis for cell in cells for axis, label in cell.axes.items() if label != cells[0].axes[axis]}
    runs = defaultdict[tuple[str, str], list[RunFolder]](list)
    for cell in cells:
        if (run := folder.run(cell)).exists:
            words = [_named(axis, label) for axis, label in cell.axes.items() if axis in varied - {"seed", "task"}]
            runs[cell.axes.get("task", ""), ", ".join(words) or "all seeds"].append(run)
    tasks = defaultdict[str, list[tuple[str, list[RunFolder]]]](list)
    for (task, name), own in itertools.islice(runs.items(), MOST_SETTINGS):
        tasks[task].append((name, own))
    sections = [
        Section(task, [name for name, _ in settings], _charts(dict(settings)))
        for task, every in tasks.items()
        for settings in batched(every, len(COLOURS))
    ]
    note = "A line is the mean over seeds, and its band their range."
    if len(runs) > MOST_SETTINGS:
        note += f" Only the first {MOST_SETTINGS} of {counted(len(runs), 'setting')} are drawn."
    return draw(sections, note) if sections else None


def _named(axis: str, label: str) -> str:
    return label if label[:1].isalpha() else f"{axis}={label}"


def _charts(runs: Mapping[str, Sequence[RunFolder]]) -> list[Chart]:
    curves = defaultdict[str, dict[str, list[_Curve]]](dict)
    for name, seeds in runs.items():
        for run in seeds:
            for title, curve in _curves(run):
                curves[title].setdefault(name, []).append(curve)
    return [Chart(title, {name: _pooled(own) for name, own in lines.items()}) for title, lines in curves.items()]


def _curves(run: RunFolder) -> Iterator[tuple[str, _Curve]]:
    curves = defaultdict[str, _Curve](dict)
    for step in run.metrics:
        for title, key, scale in (("Training reward", "reward", 1), ("Training pass rate, %", "pass_rate", 100)):
            if step.get(key) is not None:
                curves[title][step["step"]] = scale * step[key]
    for row in run.evals:
        if lacks_pass_rate(row):
            curves[f"Held-out reward: {row['task']}"][row["step"]] = row["score"]
        elif row["pass@1"] is not None:
            curves[f"Held-out pass@1, %: {row['task']}"][row["step"]] = 100 * row["pass@1"]
    yield from curves.items()


def _pooled(seeds: Sequence[_Curve]) -> list[Point]:
    """In a long run, a point stands for several steps, and holds each seed's mean over them."""
    steps = sorted({step for curve in seeds for step in curve})
    points = []
    for part in batched(steps, math.ceil(len(steps) / MOST_POINTS)):
        values = [fmean(own) for curve in seeds if (own := [curve[step] for step in part if step in curve])]
        points.append(Point(fmean(part), fmean(values), min(values), max(values)))
    return points
