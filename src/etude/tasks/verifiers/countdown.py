"""The countdown rule: an expression of + - * / and brackets that uses each number once and makes the target."""

import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from etude.tasks.verifiers.answers import answer_block, find_answer
from etude.tasks.verifiers.notation import plain

MAX_TOKENS = 200
MAX_DIGITS = 18

_TOKEN = re.compile(rf"[0-9]{{1,{MAX_DIGITS}}}|\\frac|\S")
_CLOSING = {"(": ")", "[": "]", "{": "}"}


def is_correct(completion: str, numbers: Sequence[int], target: int) -> bool:
    answer = find_answer(completion) or ""
    if answer == str(target):  # The box may be around the result, with the expression beside it.
        answer = (answer_block(completion) or "").replace(f"\\boxed{{{target}}}", answer)
    expression = re.sub(rf"^{target} ?=|= ?{target}$", "", plain(answer), count=1)
    tokens = _TOKEN.findall(expression.replace("x", "*"))
    used = [int(token) for token in tokens if token.isascii() and token.isdigit()]
    return Counter(used) == Counter(numbers) and evaluate(tokens) == target


def evaluate(tokens: Sequence[str]) -> Fraction | None:
    """The exact value, or None if the tokens are no expression or divide by zero."""
    if len(tokens) > MAX_TOKENS:
        return None
    rest = ["", *reversed(tokens)]
    try:
        value = _sum(rest)
    except (ValueError, ZeroDivisionError):
        return None
    return value if rest == [""] else None


def _sum(rest: list[str]) -> Fraction:
    value = _product(rest)
    while rest[-1] in ("+", "-"):
        value = value + _product(rest) if rest.pop() == "+" else value - _product(rest)
    return value


def _product(rest: list[str]) -> Fraction:
    value = _factor(rest)
    while rest[-1] in ("*", "/"):
        value = value * _factor(rest) if rest.pop() == "*" else value / _factor(rest)
    return value


def _factor(rest: list[str]) -> Fraction:
    token = rest.pop()
    if token == r"\frac":
        return _factor(rest) / _factor(rest)
    if token in _CLOSING:
        value = _sum(rest)
        if rest.pop() != _CLOSING[token]:
            raise ValueError("an open bracket")
        return value
    if not token.isascii():
        raise ValueError("not a number")
    return Fraction(int(token))
