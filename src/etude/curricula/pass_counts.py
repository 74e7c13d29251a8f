"""Reads how often a problem was solved from a row, in open-instruct's layout or as a list of attempts."""

import json
import math
from typing import Any

from etude.core.records import Row
from etude.core.settings import Settings
from etude.core.values import read_json
from etude.curricula.columns import as_count, as_number, value_at

MOST_ATTEMPTS = 10**9


class Columns(Settings):
    """Dot paths. The methods raise `ValueError`, with the reason, for a bad row."""

    id: str = "extra_info.index"
    """Breaks ties. A row without it goes by its position."""
    task: str | None = "dataset"
    """`false` makes all rows one task."""
    model: str = "generator_model"
    passes: str = "pass_count"
    attempts: str = "num_samples"
    pass_rate: str | None = "pass_rate"
    """As `3/8` it supplies missing counts. As a number it is only checked against them."""
    scores: str = "attempt_scores"
    """A list with a score or a boolean for each attempt, read where the counts are missing. 1 or more is a pass."""

    def task_of(self, row: Row) -> str:
        if self.task is None:
            return "all"
        task = value_at(row, self.task)
        while isinstance(task, list) and len(task) == 1:
            task = task[0]
        if task is None:
            raise ValueError(f"'{self.task}' names no task. Set columns.task to the right column, or to false.")
        return task if isinstance(task, str) else json.dumps(task, ensure_ascii=False, sort_keys=True, default=str)

    def counts(self, row: Row) -> tuple[int, int]:
        """Passes and attempts."""
        passes, attempts = as_count(value_at(row, self.passes)), as_count(value_at(row, self.attempts))
        rate = value_at(row, self.pass_rate)
        if isinstance(rate, str) and "/" in rate:
            above, _, below = rate.partition("/")
            fraction = as_count(above), as_count(below)
            if None in fraction or passes not in (None, fraction[0]) or attempts not in (None, fraction[1]):
                raise ValueError(f"'{self.pass_rate}' is {rate!r:.40}, which is not the row's passes over attempts.")
            (passes, attempts), rate = fraction, None
        if passes is None or attempts is None:
            passes, attempts = self._tally(value_at(row, self.scores))
        if not 0 < attempts <= MOST_ATTEMPTS or passes > attempts:
            raise ValueError(f"it has {passes} passes in {attempts} attempts.")
        if rate is not None:
            number = as_number(rate.replace(",", ".") if isinstance(rate, str) else rate)  # a decimal comma
            if number is None or not 0 <= number <= 1 or not math.isclose(number, passes / attempts, abs_tol=1e-8):
                raise ValueError(f"'{self.pass_rate}' is {rate!r:.40}, but the counts are {passes}/{attempts}.")
        return passes, attempts

    def _tally(self, scores: Any) -> tuple[int, int]:
        if isinstance(scores, str) and scores.startswith("["):
            scores = read_json(scores.lower())  # A CSV cell holds a list as text, perhaps with Python's True.
        if not isinstance(scores, list):
            raise ValueError(
                f"it has neither the counts '{self.passes}' and '{self.attempts}' nor a list '{self.scores}'. "
                "Other columns can be named as columns.passes, columns.attempts or columns.scores."
            )
        judged = [score if isinstance(score, bool) else as_number(score) for score in scores if score is not None]
        if None in judged:
            raise ValueError(f"'{self.scores}' must hold numbers or booleans, not {scores!r:.60}.")
        return sum(score >= 1 for score in judged if score is not None), len(judged)
