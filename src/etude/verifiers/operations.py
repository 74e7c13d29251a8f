"""Finds the operations that an expression writes down and does not carry out. Like all of sympy, it runs in workers.

Expressions come unevaluated from the parser, so `17 * 23` is still a product here.
"""

import re
from collections.abc import Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]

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
