"""A run's logs as columns, thinned to what a chart can show."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from etude.runs.logs import Record

Item = TypeVar("Item")

MOST_POINTS = 500
_SHARE = re.compile(r"(^|/)mix/|^blocks/\d+$")
"""Parts of a whole. A step that does not name one had none of it."""


def training_curves(steps: Sequence[Record], numbers: int) -> Record:
    """At most about this many numbers in all. Each point is the mean of `width` steps."""
    keys = dict.fromkeys(key for step in steps for key, value in step.items() if _is_figure(value) and key != "step")
    width = max(1, math.ceil(len(steps) / _points(numbers, len(keys))))
    columns: dict[str, list[float | None]] = {key: [] for key in keys}
    shares, ends = list(filter(_SHARE.search, keys)), []
    for start in range(0, len(steps), width):
        part, values = steps[start : start + width], defaultdict[str, list[float]](list)
        for key, value in (item for step in part for item in step.items() if _is_figure(item[1])):
            values[key].append(value)
        for key in shares:
            values[key] += [0.0] * (len(part) - len(values[key]))
        for key, column in columns.items():
            column.append(rounded(sum(values[key]) / len(values[key])) if values[key] else None)
        ends.append(part[-1]["step"])
    whole = [key for key in keys if key not in shares]
    return {
        "steps": ends,
        "width": width,
        "figures": {key: columns[key] for key in whole},
        "shares": {key: columns[key] for key in shares},
        "seconds": {
            key: sum(step.get(key) or 0 for step in steps) for key in whole if re.fullmatch(r"(\w+_)?seconds", key)
        },
    }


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
