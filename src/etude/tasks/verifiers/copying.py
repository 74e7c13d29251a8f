"""Tells an answer that repeats the question from one that was worked out. Both equal the gold in value."""

import functools
import itertools
import re

from etude.tasks.verifiers.notation import plain

_SPELLINGS = str.maketrans({"√": "sqrt", "π": "pi"})
# Brackets, `+` and `*` are left out, since terms and factors may be written in any order.
_SYMBOL = re.compile(r"\d+(?:\.\d+)?|\.\d+|sqrt|frac|pi|sin|cos|tan|log|ln|[^\s\\{}()\[\]+*%°]")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def is_copy(answer: str, gold: str, question: str) -> bool:
    """Whether the answer is written as something in the question is, and not as the gold is. Order aside."""
    return sorted(symbols(answer)) != sorted(symbols(gold)) and occurs(answer, question)


def occurs(expression: str, question: str) -> bool:
    """Whether some stretch of the question has just the expression's symbols, in any order."""
    written = symbols(expression)
    # A sum of hashes ignores order, and running sums give that of every stretch of the question in linear time.
    sums, wanted = [0, *itertools.accumulate(map(hash, symbols(question)))], sum(map(hash, written))
    return any(end - start == wanted for start, end in zip(sums, sums[len(written) :], strict=False))


@functools.lru_cache(maxsize=64)
def symbols(text: str) -> tuple[str, ...]:
    """The numbers, letters and signs of a text, each in one spelling."""
    text = plain(text.replace("\\\\", "\\")).translate(_SPELLINGS).replace("**", "^")
    return tuple(map(_spelled, _SYMBOL.findall(_THOUSANDS.sub("", text))))


def _spelled(symbol: str) -> str:
    if symbol == "frac":
        return "/"
    is_decimal = "." in symbol and symbol != "."
    return f"0{symbol}".rstrip("0").removesuffix(".").lstrip("0") if is_decimal else symbol
