"""A run's logs as columns, thinned to what a chart can show."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from etude.report.headline import Headline, named_rewards, share_of
from etude.report.measures import domain_key
from etude.runs.logs import Record

Item = TypeVar("Item")

MOST_POINTS = 500
_SHARES = (
    re.compile(r"(?P<family>blocks)/(?P<member>\d+)"),
    re.compile(r"(?P<family>endings)/(?P<member>\w+)"),
    re.compile(r"(?!rewards/)(?P<member>.+)/(?P<family>draw_share)"),
)
"""Parts of a whole. A step that does not name one had none of it."""
_NUMBERED = re.compile(r"(?P<family>curriculum/\w+)_(?P<member>\d+)")


def training_curves(steps: Sequence[Record], numbers: int) -> Record:
    """The steps' figures as columns, of about `numbers` values in all at most. Each point is the mean of `width` steps.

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


def held_out_curves(evals: Sequence[Record], figure: Headline, numbers: int) -> list[Record]:
    """For each domain: the figure and its interval, each reward, and the share of attempts that are left out."""
    scored = [record for record in evals if record[figure.key] is not None]
    tasks, names = dict.fromkeys(own["task"] for own in scored), {name for own in scored for name in named_rewards(own)}
    kept = set(spread(sorted({own["step"] for own in scored}), _points(numbers, (5 + len(names)) * len(tasks))))
    curves = []
    for task in tasks:
        if records := [record for record in scored if record["task"] == task and record["step"] in kept]:
            values = [record[figure.key] for record in records]
            ends = [figure.interval(record) or (value, value) for record, value in zip(records, values, strict=True)]
            rewards = {name: [record.get(name) for record in records] for name in sorted(names)}
            curves.append(
                {
                    "task": domain_key(task),
                    "steps": [record["step"] for record in records],
                    "values": _column(values),
                    "low": _column(low for low, _ in ends),
                    "high": _column(high for _, high in ends),
                    "broken": _column(share_of("verifier_errors", [record]) for record in records),
                    "rewards": {name: _column(own) for name, own in rewards.items() if set(own) != {None}},
                }
            )
    return curves


def _column(values: Iterable[float | None]) -> list[float | None]:
    return [None if value is None else rounded(value) for value in values]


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
