"""Columns named by dot paths, such as `extra_info.index`."""

from typing import Any

from etude.core.records import Row


def value_at(row: Row, path: str) -> Any:
    """None where the row has no such cell, or a blank one. A flat table may have the whole path as a column's name."""
    value: Any = row.get(path)
    if value is None and "." in path:
        value = row
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
    return None if isinstance(value, str) and not value.strip() else value
