"""The cells of users' rows, and what to say of a row that cannot be used."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from etude.core.errors import EtudeError
from etude.core.records import Row

ROW_FAULTS = (EtudeError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What code that expects one shape of row raises for another."""


def cell(row: Row, column: str) -> Any:
    """A column's value, or None. A dotted name reaches into nested tables, unless it names a column itself."""
    if (value := row.get(column)) is not None:
        return value
    outer, _, inner = column.partition(".")
    return cell(row[outer], inner) if isinstance(row.get(outer), Mapping) else None


def is_blank(value: object) -> bool:
    """Whether a cell holds nothing, in any of the ways that files and data frames write that."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_in(row: Row, column: str) -> str:
    """The text of a column that may be blank or absent."""
    if is_blank(value := row.get(column)):
        return ""
    if not isinstance(value, str):
        raise ValueError(f"'{column}' must be text, not {value!r:.80}.")
    return value


def require(row: Row, columns: Iterable[str]) -> None:
    for column in columns:
        if is_blank(row[column]):
            raise ValueError(f"the column '{column}' is empty. Fill it in or remove the row.")


def bad_row(place: str, row: Row, error: Exception) -> EtudeError:
    if isinstance(error, KeyError):
        return EtudeError(f"{place}: the row has no column '{error.args[0]}'. Its columns are: {list(row)[:30]}.")
    return EtudeError(f"{place}: {error}")
