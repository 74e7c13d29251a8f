"""The rule for questions about tables: values parted by `|` in any order, numbers within 0.001, text in any case."""

import re
from fractions import Fraction
from typing import Any

from etude.core.errors import EtudeError
from etude.verifiers.answers import find_answer
from etude.verifiers.notation import plain
from etude.verifiers.numbers import read_number, readings

TOLERANCE = Fraction(1, 1000)


def read_gold(gold: Any) -> list[str]:
    values = _values("|".join(map(str, gold)) if isinstance(gold, list) else str(gold))
    if gold is None or not any(values):
        raise EtudeError("The gold answer is empty.")
    return values


def is_correct(completion: str, gold: Any, question: str = "") -> bool:
    expected, unmatched = read_gold(gold), _values(find_answer(completion) or "")
    for value in expected:
        match = next((other for other in unmatched if _same(value, other, question)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return not unmatched


def _values(text: str) -> list[str]:
    return [plain(value).replace(r"\&", "&").casefold() for value in re.split(r"\\?\||\\mid\b|\\vert\b", plain(text))]


def _same(gold: str, answer: str, question: str) -> bool:
    if gold == answer:
        return True
    if read_number(gold.removesuffix("%")) is None:
        return False
    if "%" in gold and "%" in answer:
        gold, answer = gold.replace("%", ""), answer.replace("%", "")
    # A table's figures are often percentages already, so a written percent sign may be only a unit.
    expected, found = readings(gold, "percent"), readings(answer, f"{question} percent")
    return any(abs(one - other) <= TOLERANCE for one in expected for other in found)
