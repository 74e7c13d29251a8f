"""A run's logs as columns, thinned to what a chart can show."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TypeVar

from etude.runs.logs import Record

Item = TypeVar("Item")

MOST_POINTS = 500
_SHARES = (
    re.compile(r"(?P<family>blocks)/(?P<member>\d+)"),
    re.compile(r"(?P<family>endings)/(?P<member>\w+)"),
    re.compile(r"(?P<member>.+)/(?P<family>draw_share)"),
)
"""Parts of a whole. A step that does not name one had none of it."""
_NUMBERED = re.compile(r"(?P<family>curriculum/\w+)_(?P<member>\d+)")


def training_curves(steps: Sequence[Record], numbers: int) -> Record:
    """About this many numbers at most. Each point is the mean of `width` steps.

    Figures that belong on one chart, such as `blocks/4` and `blocks/8`, are gathered in a family.
    """
    keys = dict.fromkeys(key for step in steps for key, value in step.items() if _is_figure(value) and key != "step")
    width = max(1, math.ceil(len(steps) / _points(numbers, len(keys))))
    parts = [steps[start : start + width] for start in range(0, len(steps), width)]
    shares = {key for key in keys if any(pattern.fullmatch(key) for pattern in _SHARES)}
    points = [_means(part, shares) for part in parts]
    figures, families = {}, defaultdict[str, Record](dict)
    for key in keys:
        column = [point.get(key, 0 if key in shares else None) for point in points]
        if named := next(filter(None, (pattern.fullmatch(key) for pattern in (*_SHARES, _NUMBERED))), None):
            families[named["family"]][named["member"]] = column
        else:
            figures[key] = column
    times = [key for key in figures if re.fullmatch(r"(\w+_)?seconds", key)]
    return {
        "steps": [part[-1]["step"] for part in parts],
        "width": width,
        "figures": figures,
        "families": families,
        "seconds": {key: sum(step.get(key) or 0 for step in steps) for key in times},
    }


def _means(steps: Sequence[Record], shares: Collection[str]) -> dict[str, float]:
    values = defaultdict[str, list[float]](list)
    for step in steps:
        for key, value in step.items():
            if _is_figure(value):
                values[key].append(value)
    return {key: rounded(sum(own) / len(steps if key in shares else own)) for key, own in values.items()}


def held_out_curves(evals: Sequence[Record], numbers: int) -> list[Record]:
    scored = [record for record in evals if record["pass@1"] is not None]
    tasks = {record["task"]: defaultdict[str, list[float]](list) for record in scored}
    kept = set(spread(sorted({record["step"] for record in scored}), _points(numbers, 4 * len(tasks))))
    for record in (record for record in scored if record["step"] in kept):
        tasks[record["task"]]["steps"].append(record["step"])
        for name, value in zip(("values", "low", "high"), (record["pass@1"], *record["interval"]), strict=True):
            tasks[record["task"]][name].append(rounded(value))
    return [{"task": task, **columns} for task, columns in tasks.items() if columns]


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Evenly spaced items, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(place * (len(items) - 1) / (count - 1))] for place in range(count)]


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _points(numbers: int, columns: int) -> int:
    return max(2, min(MOST_POINTS, numbers // max(1, columns)))


def _is_figure(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
