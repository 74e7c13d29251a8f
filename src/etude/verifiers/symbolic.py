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
            return pending(answer, found) - _EXCUSED[check] <= pending(gold, expected)
        if check == "factored":
            return count_factors(found) >= count_factors(expected)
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


# The operations that an expression writes down and does not carry out.
# Expressions come unevaluated from the parser, so `17 * 23` is still a product here.

# Read from the text, since the parser evaluates some of them at once.
_OPERATOR = re.compile(r"(?<=\\)[a-zA-Z]+|gcd|lcm|max|min|mod|det|floor|ceil|[!|⌊⌈∑∏∫]")
_NOTATION = {"frac", "sqrt", "pi", "infty", "exp", "overline", "bar"}
# Where the gold keeps one of a family, the answer may use another: cos x / sin x for cot x.
_FAMILIES = {
    "trigonometry": re.compile(r"(?:sin|cos|tan|cot|sec|csc)h?"),
    "inverse trigonometry": re.compile(r"arc\w+"),
    "logarithm": re.compile(r"ln|lg|log"),
    "factorial": re.compile(r"!|binom|choose"),
    "absolute value": re.compile(r"\||[lr]?vert"),
}


def pending(text: str, expression: Any) -> set[str]:
    """The kinds of operation that are left to do in an expression, given as text and as parsed."""
    operators = set(_OPERATOR.findall(text)) - _NOTATION
    kinds = {next((name for name, its in _FAMILIES.items() if its.fullmatch(one)), one) for one in operators}
    for part in sympy.preorder_traversal(expression):
        if part.is_Add:
            kinds.update(_pending_in_sum(part))
        elif part.is_Mul or part.is_Pow:
            kinds.update(_pending_in_product(part))
    return kinds


def count_factors(expression: Any) -> int:
    """How many factors with a variable it is written as. A power counts as often as its exponent says."""
    powers = (factor.as_base_exp() for factor, _ in _factors(expression) if factor.free_symbols)
    return sum(int(exponent) if exponent.is_Integer and exponent > 0 else 1 for _, exponent in powers)


def _pending_in_sum(total: Any) -> Iterator[str]:
    terms = [term.doit().as_coeff_Mul()[1] for term in total.args]
    if len(set(terms)) < len(terms) or total.doit().is_Rational:
        yield "addition"


def _pending_in_product(product: Any) -> Iterator[str]:
    factors = [(factor, is_above) for factor, is_above in _factors(product) if not _is_power_of_ten(factor)]
    above = [factor for factor, is_above in factors if is_above]
    below = [factor for factor, is_above in factors if not is_above]
    for side in (above, below):
        values = [factor.doit() for factor in side if factor != -1]
        roots = [value for value in values if value.is_number and value.as_coeff_Mul()[1].is_Pow]
        if sum(value.is_Rational for value in values) > 1 or sum(root.is_algebraic is True for root in roots) > 1:
            yield "multiplication"
    bases = [factor.as_base_exp()[0] for factor, _ in factors if not factor.doit().is_algebraic or factor is sympy.I]
    if len(set(bases)) < len(bases):
        yield "multiplication"  # x^2 * x^3
    for base, exponent in (factor.args for factor, _ in factors if factor.is_Pow):
        power = sympy.Pow(base.doit(), exponent.doit())
        if power.is_Rational or (exponent.is_Integer and (base.is_Pow or base.is_Mul or base is sympy.I)):
            yield "power"
    sums = [factor.as_base_exp() for factor in above if factor.as_base_exp()[0].is_Add]
    if sum(exponent for _, exponent in sums if exponent.is_Integer) > 1:
        yield "product of polynomials" if any(base.free_symbols for base, _ in sums) else "multiplication"
    elif len(above) > 1 and any(factor.is_Add for factor in above):
        yield "common factor"
    if any(factor.is_Add and factor.has(sympy.I) for factor in below) or _shares_a_factor(above, below):
        yield "division"
    if product.doit().is_Rational and not all(factor.doit().is_Rational for factor, _ in factors):
        yield "division"  # pi / pi


def _shares_a_factor(above: list[Any], below: list[Any]) -> bool:
    """Whether a fraction of polynomials can be cancelled."""
    top, bottom = (sympy.Mul(*(factor.doit() for factor in side)) for side in (above, below))
    is_rational_function = bottom.free_symbols and top.is_polynomial() and bottom.is_polynomial()
    return bool(is_rational_function and sympy.gcd(top, bottom).free_symbols)


def _factors(product: Any, is_above: bool = True) -> Iterator[tuple[Any, bool]]:
    """Each factor other than 1, and whether it stands above the fraction bar."""
    if product.is_Mul:
        for factor in product.args:
            yield from _factors(factor, is_above)
    elif product.is_Pow and product.exp == -1:
        yield from _factors(product.base, not is_above)
    elif product.is_Rational and product.q != 1:
        yield from _factors(sympy.Integer(product.p), is_above)
        yield sympy.Integer(product.q), not is_above
    elif product != 1:
        yield product, is_above


def _is_power_of_ten(factor: Any) -> bool:
    """Scientific notation is a way to write a result."""
    return bool(factor.is_Pow and factor.base == 10 and factor.exp.is_Integer)
