"""Reads users' files of rows as a stream, each row with its place: JSONL, JSON, CSV, TSV and Parquet.

`json` and `csv` do the parsing. Streaming JSON libraries give no line numbers, pyarrow's readers force one type on a
column, and CSV sniffers take a title for the header, or skip the rows above one that has a cell too many.
Reading a JSON list whole would lose its rows' lines too, and hold all of them in memory.
"""

import csv
import functools
import gzip
import itertools
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from etude.core.errors import EtudeError
from etude.core.records import Row
from etude.core.wording import counted
from etude.data.text import (
    MAX_DEPTH,
    MAX_TEXT,
    bounded,
    decoded,
    open_bytes,
    read_json,
    repeated,
    too_deep,
    without_repeats,
)

PlacedRow = tuple[str, Row]
"""Where a row is, such as `data.csv, line 7`, and the row."""

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_CHUNK = 2**20
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a\x1e]*")  # With the marks that joining files and old editors leave.
_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 20
_MAX_HEADER = 100_000  # characters of a line in which column names are looked for

_log = logging.getLogger("etude")


def suffix_of(path: Path) -> str:
    """The suffix that names a file's format, under any compression."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, columns: Collection[str] = (), default: str = "") -> Iterator[PlacedRow]:
    """A file's rows. The cells of a CSV or TSV file stay text, so leading zeros survive.

    `columns` are names that the caller expects. They locate a header below a title, whatever its case.
    `default` is the suffix to assume when the file's own names no format.
    """
    suffix = suffix_of(path) if suffix_of(path) in SUFFIXES else default
    if not suffix:
        raise EtudeError(f"Cannot tell the format of {path}. Save it as one of: {', '.join(SUFFIXES)}.")
    with open_bytes(path) as file:
        if suffix == ".parquet":
            yield from _parquet_rows(file, str(path))
            return
        unpacked = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if path.suffix.lower() == ".gz" else file
        try:
            with decoded(unpacked, str(path)) as text:
                if suffix in (".csv", ".tsv"):
                    yield from _delimited_rows(text, str(path), "\t" if suffix == ".tsv" else ",", columns)
                else:
                    yield from json_rows(text, str(path))
        except (EOFError, zlib.error) as error:
            raise EtudeError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


def json_rows(stream: TextIO, name: str) -> Iterator[PlacedRow]:
    """The objects of a stream, whether one a line, spread over lines or in a list. Holds one chunk at a time."""
    decode = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode
    text, start, line = "", 0, 1  # The chunk, where its unread part starts, and the line that this is on.
    in_list = exhausted = False
    while True:
        begin = _BETWEEN_ROWS.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, begin)
        start, first = begin, text[begin : begin + 1]
        if first == "{":
            try:
                row, end = decode(text, start)
                if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:  # Few rows need the walk.
                    bounded(row)
            except json.JSONDecodeError as error:
                is_cut_by_chunk = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
                if exhausted or not is_cut_by_chunk:
                    raise _invalid_json(error, start, name, line) from None
            except RecursionError:
                raise EtudeError(f"{name}, line {line}: {too_deep()}") from None
            except ValueError as error:
                raise EtudeError(f"{name}, line {line}: {error}") from None
            else:
                yield f"{name}, line {line}", row
                line += text.count("\n", start, end)
                start = end
                continue
        elif first == ("]" if in_list else "["):
            start, in_list = start + 1, not in_list
            continue
        elif first:
            found = text[start : start + 40].partition("\n")[0]
            raise EtudeError(f'{name}, line {line}: a row must be a JSON object, {{"column": ...}}, not {found!r}.')
        elif exhausted:
            if in_list:
                raise EtudeError(f"{name}, line {line}: the list of rows has no closing ']'. Is the file cut short?")
            return
        if (held := len(text) - start) >= MAX_TEXT:
            raise _too_long(f"{name}, line {line}")
        more = stream.read(min(max(_CHUNK, held), MAX_TEXT - held))
        text, start, exhausted = text[start:] + more, 0, not more


def _too_long(place: str) -> EtudeError:
    return EtudeError(f"{place}: the row has more than {MAX_TEXT:,} characters. Shorten it.")


def _invalid_json(error: json.JSONDecodeError, start: int, name: str, line: int) -> EtudeError:
    lines_on = error.doc.count("\n", start, error.pos)
    near = error.doc[max(start, error.pos - 20) : error.pos + 20]
    where = f"near {near!r}" + (f" on line {line + lines_on}" if lines_on else "")
    return EtudeError(f"{name}, line {line}: the row is not valid JSON, {where}: {error.msg.removesuffix(' at')}.")


def _delimited_rows(stream: TextIO, name: str, usual: str, columns: Collection[str]) -> Iterator[PlacedRow]:
    csv.field_size_limit(max(MAX_TEXT, csv.field_size_limit()))
    lines = iter(lambda: stream.readline(MAX_TEXT + 1), "")
    top = list(itertools.islice(lines, _MAX_TITLE_LINES))
    skipped, delimiter = _find_header(top, usual, {column.casefold() for column in columns})
    if title := next(filter(_has_cells, top[:skipped]), None):
        _log.warning(
            f"warning: {name}: the header is on line {skipped + 1}, so {title.strip()!r:.60} is read as a title."
        )
    is_padded = f"{delimiter} " in "".join(top[skipped : skipped + 1])  # Otherwise a leading space is the cell's own.
    body = itertools.chain(top[skipped:], lines)
    records = _records(body, name, skipped + 1, delimiter=delimiter, skipinitialspace=is_padded)

    place, written = next(records, (name, []))
    written = [cell.strip() for cell in written]
    absent = {column.casefold(): column for column in columns if column not in written}
    header = [absent.get(cell.casefold(), cell) for cell in written]
    while header and not header[-1]:
        header.pop()
    if twice := repeated(filter(None, header)):
        raise EtudeError(f"{place}: two columns are named {twice!r}. Rename one.")
    repeats = 0
    for place, cells in records:
        if not "".join(cells).strip(" \t\x1a"):
            continue
        if cells == written:
            repeats += 1
        elif len(cells) < len(header) or any(cells[len(header) :]):
            raise EtudeError(
                f"{place}: the header has {len(header)} columns, {header}, but the row has {len(cells)}. "
                f"Give every row every column, and put a cell that holds {delimiter!r} in double quotes."
            )
        else:
            yield place, dict(zip(header, cells, strict=False))
    if repeats:
        _log.warning(f"warning: {name}: skipped {counted(repeats, 'repeat')} of the header, as joined files have.")


def _records(lines: Iterable[str], name: str, first: int, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    """Each record's place and cells. The lines are numbered from `first`."""
    line, held = first, 0

    def within_limit(text: str) -> str:
        nonlocal held
        if (held := held + len(text)) > MAX_TEXT:
            raise _too_long(f"{name}, line {line}")
        return text

    reader = csv.reader(map(within_limit, lines), strict=True, **dialect)
    try:
        for cells in reader:
            yield f"{name}, line {line}", cells
            line, held = first + reader.line_num, 0
    except csv.Error as error:
        raise EtudeError(
            f"{name}, line {line}: the row's quotes do not pair up ({error}). "
            'Put a cell that holds a quote in double quotes, and write that quote twice: "a ""b"" c".'
        ) from None


def _find_header(top: list[str], usual: str, expected: Collection[str]) -> tuple[int, str]:
    """How many lines precede the header, and the delimiter. The header names the most expected columns.

    What precedes it must be a title and not a table: no quote is left open, and at most one line is as wide as it.
    """

    @functools.cache
    def cells(number: int, delimiter: str) -> list[str]:
        written = next(csv.reader([top[number][:_MAX_HEADER]], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip().casefold() for cell in written if cell.strip()]

    def follows_title(number: int, delimiter: str) -> bool:
        as_wide = sum(
            len(cells(above, delimiter)) >= len(cells(number, delimiter)) for above in filled if above < number
        )
        return as_wide <= 1 and sum(quotes[:number]) % 2 == 0

    def rank(candidate: tuple[int, str]) -> tuple[int, int, int, bool]:
        number, delimiter = candidate
        named = len(set(cells(number, delimiter)).intersection(expected)) if follows_title(number, delimiter) else 0
        return named, -number, len(cells(number, delimiter)), delimiter == usual

    filled, quotes = [number for number, line in enumerate(top) if _has_cells(line)], [line.count('"') for line in top]
    return max(itertools.product(filled, _DELIMITERS), key=rank, default=(0, usual))


def _has_cells(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + " \n")) and not line.startswith("sep=")


def _parquet_rows(file: BinaryIO, name: str) -> Iterator[PlacedRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False).iter_batches(256)
        yield from arrow_rows(batches, name)
    except pyarrow.ArrowException as error:
        raise EtudeError(f"{name} is not a whole Parquet file. Copy or save it again. ({error})") from None


def arrow_rows(batches: Iterable[Any], name: str) -> Iterator[PlacedRow]:
    """The rows of Arrow tables, with JSON columns read and each float32 as it prints: 0.1, and not 0.10000000149."""
    import pyarrow

    def has_json(kind: Any) -> bool:
        return isinstance(kind, pyarrow.JsonType) or any(has_json(kind.field(at).type) for at in range(kind.num_fields))

    def parsed(value: Any, kind: Any) -> Any:
        """`datasets` stores as JSON text whatever has no one shape, such as the messages of a chat with tool calls."""
        if value is None or not has_json(kind):
            return value
        if isinstance(kind, pyarrow.JsonType):
            return read_json(value)
        if isinstance(kind, pyarrow.StructType):
            return {inner.name: parsed(value[inner.name], inner.type) for inner in kind}
        return [parsed(item, kind.value_type) for item in value] if hasattr(kind, "value_type") else value

    def retyped(field: Any, new: Any) -> Any:
        """`field` with `new` for each float32 in it, however deep."""
        if field.type == pyarrow.float32():
            return field.with_type(new)
        if isinstance(field.type, pyarrow.StructType):
            return field.with_type(pyarrow.struct([retyped(inner, new) for inner in field.type]))
        if isinstance(field.type, pyarrow.ListType):
            return field.with_type(pyarrow.list_(retyped(field.type.value_field, new)))
        return field

    numbers = itertools.count(1)
    for batch in batches:
        printed, widened = (
            pyarrow.schema([retyped(field, new) for field in batch.schema])
            for new in (pyarrow.string(), pyarrow.float64())
        )
        may_be_long, as_json = batch.nbytes > MAX_TEXT, [field for field in batch.schema if has_json(field.type)]
        for row in batch.cast(printed).cast(widened).to_pylist():
            place = f"{name}, row {next(numbers)}"
            if may_be_long and len(str(row)) > MAX_TEXT:
                raise _too_long(place)
            try:
                row |= {field.name: parsed(row[field.name], field.type) for field in as_json}
            except ValueError as error:
                raise EtudeError(f"{place}: a JSON column cannot be read: {error}") from None
            yield place, row


def numbered(rows: Iterable[Row], name: str) -> Iterator[PlacedRow]:
    """Gives places to rows that come from no text file: row 1, row 2 and so on."""
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
