"""Reads names, counts and numbers from users' rows. Columns are named by dot paths, such as `extra_info.index`."""

import math
from typing import Any

from etude.core.cells import cell, is_blank
from etude.core.records import Row


def value_at(row: Row, path: str | None) -> Any:
    """The cell without the space around it, or None if it is blank."""
    if path is None or is_blank(value := cell(row, path)):
        return None
    return value.strip() if isinstance(value, str) else value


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
