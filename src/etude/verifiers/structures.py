"""The rules for answers that are data: grids, orderings, tables and JSON values. They are read, never run."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from etude.core.errors import EtudeError
from etude.core.records import Verdict
from etude.data.text import read_literal
from etude.verifiers.answers import answer_block, find_answer, find_fenced
from etude.verifiers.notation import plain
from etude.verifiers.numbers import read_number, readings

MAX_LENGTH = 100_000
MAX_DEPTH = 50

_NOTHING = object()
"""Stands for no answer, since None is a value."""


def read_gold(gold: Any, kind: type) -> Any:
    """A gold that is a list or a dict, given as such or as its text."""
    value = _literal(gold, len(gold)) if isinstance(gold, str) else gold
    if not isinstance(value, kind) or not value:
        raise EtudeError(f"The gold answer {str(gold)[:80]!r} is not a {kind.__name__} with something in it.")
    return value


def same_grid(completion: str, gold: Any) -> bool:
    return _same(read_gold(gold, list), _literal(_find_data(completion)))


def same_order(completion: str, gold: Any) -> bool:
    """Whether the answer lists the gold's names in order, in any case. The names need no quotes."""
    expected, text = read_gold(gold, list), _find_data(completion)
    found = _literal(text)
    if found is _NOTHING and (names := re.fullmatch(r"\[([^\[\]]*)\]", text.strip())):
        found = names[1].split(",")
    return isinstance(found, list | tuple) and list(map(_word, found)) == list(map(_word, expected))


def same_word(completion: str, gold: Any) -> bool:
    if not _word(gold):
        raise EtudeError("The gold answer is empty.")
    return _word(plain(find_answer(completion) or "")) == _word(gold)


def judge_table(completion: str, gold: Any) -> Verdict:
    """A zebra puzzle's `header` and `rows`. `partial` is the share of right cells. Columns go by their names."""
    expected = _cells(read_gold(gold, Mapping))
    if not expected:
        raise EtudeError(f"The gold answer {str(gold)[:80]!r} needs a header, and rows of its length.")
    found = _cells(_literal(_find_data(completion)))
    share = len(expected.items() & found.items()) / max(len(expected), len(found))
    return Verdict(share == 1, float(share == 1), {"partial": share})


def read_prediction(gold: Any) -> tuple[str, Any]:
    """Whether a gold such as `"output": 3` gives a function's output or its input, and the value."""
    is_unbraced = isinstance(gold, str) and not gold.lstrip().startswith("{")
    table = read_gold(f"{{{gold}}}" if is_unbraced else gold, Mapping)
    if list(table) not in (["input"], ["output"]):
        raise EtudeError(f"The gold answer {str(gold)[:80]!r} must give either an input or an output.")
    ((key, value),) = table.items()
    return key, value


def same_prediction(completion: str, gold: Any) -> bool:
    """Whether the answer is the gold's value, under the same key or bare."""
    key, expected = read_prediction(gold)
    text = _find_data(completion).strip()
    found = _literal(f"{{{text}}}" if text.startswith(f'"{key}":') else text)
    return _same({key: expected}, found) or _same(expected, found)


def _find_data(completion: str) -> str:
    block, fenced = answer_block(completion), find_fenced(completion, ("json", "python", "py"))
    if fenced is not None and (fenced != block or r"\boxed" not in fenced):
        return fenced.strip().strip("`")
    return (find_answer(completion) or "").replace(r"\{", "{").replace(r"\}", "}")


def _literal(text: str, limit: int = MAX_LENGTH) -> Any:
    """The value of JSON or of a Python literal."""
    if len(text) > limit:
        return _NOTHING
    try:
        return read_literal(text, MAX_DEPTH)
    except ValueError:
        return _NOTHING


def _same(gold: Any, answer: Any) -> bool:
    """Equality of JSON values, in which `true` is not 1."""
    if isinstance(gold, Mapping):
        has_keys = isinstance(answer, Mapping) and gold.keys() == answer.keys()
        return has_keys and all(_same(value, answer[key]) for key, value in gold.items())
    if isinstance(gold, list | tuple):
        return isinstance(answer, list | tuple) and len(gold) == len(answer) and all(map(_same, gold, answer))
    return isinstance(gold, bool) == isinstance(answer, bool) and bool(gold == answer)


def _word(value: Any) -> str:
    return " ".join(str(value).strip(" \n\"'").split()).casefold()


def _cells(table: Any) -> dict[tuple[int, str], str]:
    """A table's cells by row and column name, or none if it is malformed."""
    match table:
        case {"header": [*header], "rows": [*rows]}:
            names = list(map(_word, header))
            is_even = all(isinstance(row, list | tuple) and len(row) == len(names) for row in rows)
            if is_even and len(set(names)) == len(names):
                return {
                    (index, name): _word(cell)
                    for index, row in enumerate(rows)
                    for name, cell in zip(names, row, strict=True)
                }
    return {}


# The rule for questions about tables: values parted by `|` in any order, numbers within 0.001, text in any case.

TOLERANCE = Fraction(1, 1000)


def _gold_values(gold: Any) -> list[str]:
    values = _values("|".join(map(str, gold)) if isinstance(gold, list) else str(gold))
    if gold is None or not any(values):
        raise EtudeError("The gold answer is empty.")
    return values


def same_values(completion: str, gold: Any, question: str = "") -> bool:
    expected, unmatched = _gold_values(gold), _values(find_answer(completion) or "")
    for value in expected:
        match = next((other for other in unmatched if _same_value(value, other, question)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return not unmatched


def _values(text: str) -> list[str]:
    return [plain(value).replace(r"\&", "&").casefold() for value in re.split(r"\\?\||\\mid\b|\\vert\b", plain(text))]


def _same_value(gold: str, answer: str, question: str) -> bool:
    if gold == answer:
        return True
    if read_number(gold.removesuffix("%")) is None:
        return False
    if "%" in gold and "%" in answer:
        gold, answer = gold.replace("%", ""), answer.replace("%", "")
    # A table's figures are often percentages already, so a written percent sign may be only a unit.
    expected, found = readings(gold, "percent"), readings(answer, f"{question} percent")
    return any(abs(one - other) <= TOLERANCE for one in expected for other in found)
