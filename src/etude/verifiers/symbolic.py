"""Whether two expressions are exactly equal. It runs in workers only, since sympy can take any time and memory.

Expressions are read by math-verify's parser, corrected where it guesses. Its comparison, which rounds, is not used.
"""

import functools
import random
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, Literal

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy  # type: ignore[import-untyped]

from etude.verifiers import operations

Check = Literal[
    "readable", "equal", "multiple", "positive multiple", "worked out", "multiplied out", "expanded", "factored"
]

_EXCUSED = {
    "worked out": {"common factor", "product of polynomials"},
    "multiplied out": {"common factor"},
    "expanded": set[str](),
}
"""The operations that an answer may leave undone under each check, though the gold has none of them."""

_DIGITS = (20, 400)
"""Irrational values are equal if they agree this far: first cheaply, then beyond any decimal that `_read` takes."""
_POINTS = 3

_GROUP = r"\(((?:[^()]|\([^()]*+\))*+)\)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"(\\sqrt(?:\[\w+\])?|\^) ?{_GROUP}", r"\1{\2}"),
        (r"(\\sqrt(?:\[\w+\])?) ?(\d+|[a-zA-Z]|\\pi)", r"\1{\2}"),
        (r"\^ ?(-\d+|-[a-zA-Z])", r"^{\1}"),
        (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
        (r"(?<![\d.^_])(\d+(?:\.\d+)?)[eE]([-+]?\d+)$", r"\1*10^{\2}"),
        (r"(?<![\\a-zA-Z])([a-z]{0,2}d) ?(?=[a-zA-Z]|\\(?:pi|sqrt))", r"\1*"),  # a product, not a differential
        (r"([_^])(\d) ", r"\1{\2} "),
        (r"%", r"*\\frac{1}{100}"),
    )
]
_MIXED = re.compile(r"(?<![\d.^_])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}(?! ?\^)")
_RECURRING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?")
_MISREAD = re.compile(r"\d +\d|\d{301}|\d_|!!|'|\^ ?\{?T|\\approx|\\variable")


class _Parser(_Latex2Sympy):  # type: ignore[misc]
    def parse_number(self, text: str) -> Any:
        """Keeps a decimal exact."""
        return sympy.Rational(text)

    def convert_postfix_list(self, arr: Sequence[Any], i: int = 0) -> Any:
        """Multiplies neighbours. The original takes `2(3)` for a mixed number, and so for 5."""
        return sympy.Mul(*map(self.convert_postfix, arr[i:]), evaluate=False)


def holds(check: Check, gold: str, answer: str) -> bool:
    """Whether the gold can be read, or the answer is equal to it, a constant multiple of it, or taken as far as it."""
    try:
        expected = _read(gold)
        if check == "readable":
            return True
        found = _read(answer)
        if check in _EXCUSED:
            return operations.pending(answer, found) - _EXCUSED[check] <= operations.pending(gold, expected)
        if check == "factored":
            return operations.count_factors(found) >= operations.count_factors(expected)
        pairs = list(_samples(expected, found))
        if check != "equal":
            factor = sympy.cancel(pairs[0][1] / pairs[0][0])
            if not (factor.is_positive or (check == "multiple" and factor.is_nonzero)):
                return False
            pairs = [(factor * left, right) for left, right in pairs]
        return bool(pairs) and all(_same_constant(left, right) for left, right in pairs)
    except MemoryError:
        raise
    except Exception:  # The parser raises bare exceptions, and sympy every kind, on text that is not mathematics.
        return False


@functools.lru_cache(maxsize=4096)
def _read(text: str) -> Any:
    text = _RECURRING.sub(_recurring_as_fraction, text)
    text = text.replace("°", r"*\pi/180" if re.search(r"\\(sin|cos|tan|cot|sec|csc)", text) else "")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _MIXED.sub(lambda mixed: rf"(\frac{{{int(mixed[1]) * int(mixed[3]) + int(mixed[2])}}}{{{mixed[3]}}})", text)
    if _MISREAD.search(text):
        raise ValueError("the parser would misread it, or it has too many digits")
    expression = _Parser(config=ConversionConfig(lowercase_symbols=False)).parse(text)
    if not isinstance(expression, sympy.Expr):
        raise ValueError("not one value")
    real_roots = {
        root: -sympy.Pow(-root.base, root.exp, evaluate=False)
        for root in expression.atoms(sympy.Pow)
        if root.base.is_Rational and root.base < 0 and root.exp.is_Rational and root.exp.p * root.exp.q % 2
    }
    with sympy.evaluate(False):  # What the answer left undone must stay so.
        return expression.xreplace({sympy.Symbol("i"): sympy.I, **real_roots})


def _recurring_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(repeated), (10 ** len(repeated) - 1) * 10 ** len(fixed))
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


def _samples(gold: Any, answer: Any) -> Iterator[tuple[Any, Any]]:
    """Both expressions at fixed points. Where a variable is negative, only real values count."""
    symbols = sorted(gold.free_symbols | answer.free_symbols, key=str)
    if not symbols:
        yield gold.doit(), answer.doit()
        return
    draw = random.Random(0)
    for index in range(2 * _POINTS):
        signs = [1] if index < _POINTS else [-1] if index == _POINTS else [1, -1]
        scale = 5 ** (index % _POINTS)
        point = {name: draw.choice(signs) * sympy.Rational(scale * draw.randint(20, 100), 101) for name in symbols}
        pair = gold.subs(point).doit(), answer.subs(point).doit()
        if index < _POINTS or all(value.evalf().is_real for value in pair):
            yield pair


def _same_constant(gold: Any, answer: Any) -> bool:
    if gold == answer:
        return bool(gold is not sympy.nan and gold is not sympy.zoo)
    difference = gold - answer
    if difference.is_Rational:
        return bool(difference == 0)
    if gold == 0:
        return bool(answer.equals(0))
    return all(_agree(gold, answer, digits) for digits in _DIGITS)


def _agree(gold: Any, answer: Any, digits: int) -> bool:
    expected, found = gold.evalf(digits + 10), answer.evalf(digits + 10)
    return bool(expected.is_finite and abs(expected - found) <= abs(expected) / sympy.Integer(10) ** digits)
