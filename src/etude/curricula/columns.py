"""Cells of users' rows. Columns are named by dot paths, such as `extra_info.index`."""

import math
from typing import Any

from etude.core.records import Row


def value_at(row: Row, path: str | None) -> Any:
    """None where the row has no such cell, or a blank one. A flat table may have the whole path as a column's name."""
    if path is None:
        return None
    value: Any = row.get(path)
    if value is None and "." in path:
        value = row
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, str):
        return value.strip() or None
    return None if isinstance(value, float) and math.isnan(value) else value


def as_count(value: Any) -> int | None:
    """A whole number from 0 up, however it is written. Anything else, a boolean too, is None."""
    if type(value) is int:
        return value if value >= 0 else None
    number = as_number(value)
    return int(number) if number is not None and number >= 0 and number.is_integer() else None


def as_number(value: Any) -> float | None:
    """A finite number, however it is written. Anything else, a boolean too, is None."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None
