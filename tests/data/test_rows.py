import csv
import gzip
import io
import json
import re
from unittest.mock import patch

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.errors import EtudeError
from etude.data import rows
from etude.data.rows import json_rows, read_rows

ROWS = [{"prompt": 'Say "né", twice', "answer": "007"}, {"prompt": "two\nlines", "answer": "NA"}]
CSV = 'prompt,answer\n"Say ""né"", twice",007\n"two\nlines",NA\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(tmp_path / name, ("prompt", "answer")))

    return read


SAVED = {
    "plain.csv": CSV,
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n,\r\n",
    "semicolons.csv": 'sep=;\nprompt;answer\n"Say ""né"", twice";007\n"two\nlines";NA\n',
    "unicode.tsv": 'prompt\tanswer\n"Say ""né"", twice"\t007\n"two\nlines"\tNA\n'.encode("utf-16"),
    "title.csv": "My questions; second draft\n\n" + CSV,
    "capitals.csv": CSV.replace("prompt,answer", "Prompt, ANSWER "),
    "padded.csv": CSV.replace(",answer", ", answer").replace(",007", ', "007"'),
    "spare-cells.csv": 'prompt,answer,\n"Say ""né"", twice",007,\n"two\nlines",NA,\n',
    "joined.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "plain.jsonl": JSONL,
    "spaced.jsonl": "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n"),
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_alike_however_it_was_saved(read, name):
    assert [row for _, row in read(name, SAVED[name])] == ROWS


def test_parquet_keeps_types_and_counts_rows(tmp_path):
    nested = [{"a": "007", "b": {"c": [1, 2]}}, {"a": None, "b": {"c": []}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(nested), path := tmp_path / "a.parquet")
    assert list(read_rows(path)) == [(f"{path}, row 1", nested[0]), (f"{path}, row 2", nested[1])]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", "Title\n" + CSV + "\nlast,1\n", [3, 4, 7]),
        ("a.jsonl", '\n{"a": 1}\n\n{"a":\n2}\n{"a": 3}', [2, 4, 6]),
    ],
)
def test_places_are_the_lines_that_an_editor_shows(read, name, content, lines):
    assert [int(place.rpartition("line ")[2]) for place, _ in read(name, content)] == lines


REFUSED = {
    "comma.csv": (CSV + "how much,1,000\n", "line 5: the header has 2 columns, .* the row has 3"),
    "short.csv": (CSV + "alone\n", "line 5: the header has 2 columns, .* the row has 1"),
    "quote.csv": (CSV + '"never closed,1\nnext,2\n', "line 5: the row's quotes"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "line 1: two columns are named 'answer'"),
    "windows.csv": (CSV.encode("cp1252"), "line 2, is not UTF-8"),
    "cut.jsonl": (JSONL + '{"prompt": "a', "line 3: the row is not valid JSON"),
    "open.jsonl": ('{"a": 1\n' + JSONL, "line 1: the row is not valid JSON"),
    "python.jsonl": ("{'a': 1}\n", "line 1: the row is not valid JSON"),
    "text.jsonl": (JSONL + '"words"\n', "line 3: a row must be a JSON object"),
    "twice.jsonl": ('{"a": 1, "a": 2}', "line 1: the key 'a' comes twice"),
    "deep.jsonl": ('{"a": ' + "[" * 100_000, "line 1: .* nested more than 100 deep"),
    "unstorable.jsonl": ('{"a": ' + "[" * 600 + "]" * 600 + "}", "line 1: .* nested more than 100 deep"),
    "cut.json": (json.dumps(ROWS)[:-1], "no closing"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cut short"),
    "text.parquet": (CSV, "not a whole Parquet file"),
    "sheet.xlsx": ("", "Cannot tell the format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_fault_is_named_by_file_and_line(read, name):
    content, message = REFUSED[name]
    with pytest.raises(EtudeError, match=message) as refusal:
        read(name, content)
    assert name in str(refusal.value)


LONG = "x" * 101
TOO_LONG = {
    "endless.jsonl": ('{"a": 1}\n{"a": "' + LONG * 10, "line 2"),
    "whole.jsonl": (f'{{"a": 1}}\n{{"a": "{LONG}"}}\n', "line 2"),
    "cell.csv": (f"a\n{LONG}\n", "line 2"),
    "cells.csv": (f'a,b\n1,2\n"{LONG[:40]}\n{LONG[:40]}",{LONG[:40]}\n', "line 3"),
    "nested.parquet": (pandas.DataFrame({"a": [["x"], [LONG[:60], LONG[:60]]]}).to_parquet(), "row 2"),
}


@pytest.mark.parametrize("name", TOO_LONG)
def test_the_limit_on_a_row_holds_in_every_format(read, monkeypatch, name):
    monkeypatch.setattr(rows, "MAX_TEXT", 100)
    content, place = TOO_LONG[name]
    with pytest.raises(EtudeError, match=f"{place}: the row has more than 100 characters"):
        read(name, content)


def test_the_limit_is_on_a_row_and_not_on_the_file(read, monkeypatch):
    monkeypatch.setattr(rows, "MAX_TEXT", 100)
    assert (
        len(read("a.jsonl", f'{{"a": "{LONG[:91]}"}}\n' * 9)) == len(read("a.csv", "a\n" + f"{LONG[:99]}\n" * 9)) == 9
    )


@pytest.mark.parametrize(
    "content",
    [
        'prompt,label\nSay yes,yes\n"Fill in:\nprompt,answer\nand stop",ok\nSay hi,hi\n',
        'question;label\n"Fill in:\nprompt,answer\nand stop";ok\nSay yes;yes\nSay hi;hi\n',
        "prompt,label\nSay yes,yes\nprompt,answer\nSay hi,hi\n",
        "question\nSay yes\nprompt\nSay hi\n",
    ],
)
def test_a_row_that_looks_like_a_header_stays_a_row(read, content):
    found = [row for _, row in read("a.csv", content)]
    assert len(found) == 3
    assert list(found[0]) == re.split("[,;]", content.partition("\n")[0])


@pytest.mark.parametrize(
    ("name", "said"),
    [("title.csv", "header is on line 3, so 'My questions; second draft' is"), ("joined.csv", "skipped 1 repeat of")],
)
def test_no_line_is_skipped_without_a_word(read, caplog, name, said):
    read(name, SAVED[name])
    (message,) = caplog.messages
    assert said in message


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=4), st.integers(1, 9), st.booleans())
def test_json_survives_any_chunk_boundary(table, chunk, as_list):
    text = json.dumps(table, indent=1) if as_list else "\n".join(json.dumps(row, ensure_ascii=False) for row in table)
    with patch.object(rows, "_CHUNK", chunk):
        assert [row for _, row in json_rows(io.StringIO(text), "a")] == table


cells = st.text('0a,;|"\t\n ', max_size=6).map("{}x".format)


@given(table=st.lists(st.tuples(cells, cells), max_size=4), delimiter=st.sampled_from(",;\t|"))
def test_cells_survive_any_delimiter(tmp_path_factory, table, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("a", "b"), *table])
    assert [(row["a"], row["b"]) for _, row in read_rows(path)] == table
