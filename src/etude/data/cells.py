"""The cells of users' rows, and what to say of a row that cannot be used."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from etude.core.errors import EtudeError
from etude.core.records import Row
from etude.data.text import read_literal

ROW_FAULTS = (EtudeError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What code that expects one shape of row raises for another."""

# ShareGPT's `from` and `value` count too, so that such a chat is refused and not trained on as text.
_SAVED_CHAT = re.compile(r"""\s*+\[\s*+\{.*?['"](?:role['"]|from['"]:\s*+['"](?:system|human|user))""", re.DOTALL)
# pandas writes lists from Parquet as NumPy prints them: `["a" "b"]`, or inside a table `array([1], dtype=object)`.
_NUMPY_SPELLING = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\d.}\])]|True|False)(?P<gap>\s++(?=['"{\[\dTF-]|array))?"""
    r"""|(?:array|np\.\w++)(?=\()|,\s*+dtype=[\w<']++"""
)


def cell(row: Row, column: str) -> Any:
    """A column's value, or None. A dotted name reaches into nested tables, unless it names a column itself."""
    if (value := row.get(column)) is not None:
        return value
    outer, _, inner = column.partition(".")
    table = structured(row.get(outer)) if inner else None
    return cell(table, inner) if isinstance(table, Mapping) else None


def structured(value: Any) -> Any:
    """Reads a list or a table that CSV holds as text, in JSON or as pandas writes it. Other values pass through."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return read_literal(_NUMPY_SPELLING.sub(lambda part: (part["item"] or "") + "," * bool(part["gap"]), value))
    except ValueError as error:
        raise ValueError(f"the cell {value[:80]!r} cannot be read as a list or a table: {error}") from None


def chat_in(value: Any) -> Any:
    """A cell that may hold text or chat messages, with messages that were saved as text read back."""
    if not (isinstance(value, str) and _SAVED_CHAT.match(value)):
        return value
    # A question may start with a list. A cell that was cut short ends inside one, and is refused.
    listed, _, question = value.rpartition("]")
    with contextlib.suppress(ValueError):
        if question.strip() and isinstance(structured(f"{listed}]"), list):
            return value
    return structured(value)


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
