"""Reads the form of a maths answer: a list, tuple, interval, matrix or equation, down to its single values."""

import re
from dataclasses import dataclass

from etude.verifiers.notation import TEXT, plain, tidy
from etude.verifiers.numbers import QUALIFIER

MAX_LENGTH = 2_000
MAX_DEPTH = 20
MAX_SIGNS = 4
"""The most `\\pm` in one value."""


@dataclass(frozen=True)
class Unordered:
    """Solutions, the members of a set or the parts of a union."""

    items: tuple["Form", ...]


@dataclass(frozen=True)
class Ordered:
    """A tuple, vector, interval, ratio or the rows of a matrix. Two are alike only if their brackets are."""

    brackets: str
    items: tuple["Form", ...]


@dataclass(frozen=True)
class Relation:
    """`=`, `<`, `<=` or `!=` between sides. Only `=` may have more than two."""

    sign: str
    sides: tuple["Form", ...]


Form = str | Unordered | Ordered | Relation
"""A string is a single value: a number, an expression or words."""

FUNCTIONS = r"sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp"
NAME = re.compile(
    r"(?:\\angle ?|m ?\\angle ?)?(?:\\(?:vec|overline|hat|bar) ?\{\w{1,3}\}|\\(?!pi|infty)[a-zA-Z]+|[a-zA-Z][a-zA-Z ]*)"
    r"(?:_(?:\w|\{[\w\\ ]+\}))?(?:\^\{-1\})?'?(?:\([\w ,]+\))?|\([a-z]\w{0,2}(?: ?, ?[a-z]\w{0,2})+\)"
)
"""What can stand before `=` as the name of the answer, such as `x_1`, `f(x)`, `\\theta` or `(x, y)`."""

_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\leq?(?:slant)?(?![a-z])|≤", "<="),
        (r"\\geq?(?:slant)?(?![a-z])|≥", ">="),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\neq?(?![a-z])|≠", "≠"),
        (r"\\in(?![a-z])|∈", "="),
        (r"\\pm(?![a-z])|\+/-", "±"),
        (r"\\mp(?![a-z])", "∓"),
        (r"\\cup(?![a-z])|(?<=[)\]]) ?U ?(?=[(\[])|\N{UNION}", ";"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\(?:emptyset|varnothing)|∅", r"\\{\\}"),
        (r"\\mathbb ?\{R\}|^all real numbers$", r"(-\\infty,\\infty)"),
        (r"∞|(?<![\\a-z])inf(?:inity)?\b", r"\\infty "),
        (r"π|(?<![\\a-zA-Z])pi\b", r"\\pi "),
        (r"√", r"\\sqrt"),
        (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
        (r"\*\*", "^"),
        (r"(?:\\approx|≈) ?-?[\d.]+(?:\\l?dots)?$", ""),
        (r"^\\\{ ?[a-z](?: ?= ?\(-\\infty,\\infty\))? ?(?:\\mid\b|[|:]) ?(.*[<>].*)\\\}$", r"\1"),  # {x | x > 1}
        # Two bounds that both hold are one interval, where "or" would make a union.
        (r"^([a-z]) ?>(=?)([^<>]+) and \1 ?<(=?)([^<>]+)$", r"\3<\2\1<\4\5"),
        (r"^([a-z]) ?<(=?)([^<>]+) and \1 ?>(=?)([^<>]+)$", r"\5<\4\1<\2\3"),
        (r"(?:, ?| )(?:and|or)\b", ","),
    )
]
_BRACKET = r"(?P<open>\\begin ?\{\w+\}|\\\{|[(\[{])|(?P<close>\\end ?\{\w+\}|\\\}|[)\]}])"
_MATRIX = re.compile(
    r"(?P<factor>[^()\[\]]*?)[(\[]? ?\\begin ?\{(?:[pb]?matrix\}|array\} ?\{[lcr |]+\})"
    r"(?P<cells>(?:(?!\\begin).)*)\\end ?\{\w+\} ?[)\]]?"
)
_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})++(?!\d)")
_UNIT_END = r"(?: ?\^ ?\{?-?[123]\}?)?(?= ?(?:[,;)\]/]|\\text|$))"
_SHORT_UNIT = r"[mcdk]m|[mk]g|m[lL]|ft|in|yd|mi|lbs?|oz|mph|hrs?|min|sec|sq|deg|rad|day"
_WORD_UNIT = rf"(?:{_SHORT_UNIT}|(?!{FUNCTIONS})[a-zA-Z]{{4,}}+)\.?"
_TEXT_UNIT = re.compile(rf"(?: ?/)? ?{TEXT.pattern}{_UNIT_END}")
_BARE_UNIT = re.compile(rf"(?:(?<=[\d}}])|(?<=\\pi)) {_WORD_UNIT}(?:[ /](?:per|[hs]|{_WORD_UNIT})){{0,4}}{_UNIT_END}")
_UNIT_NAME = re.compile(r"(?:[a-zA-Z]{2,}+|[mshglLNJKWVCF])(?:[ ./-]++[a-zA-Z]++|\^\{?[23]\}?)*+\.?")
_MONTH = "january|february|march|april|may|june|july|august|september|october|november|december"
_NO_UNIT = re.compile(rf"{QUALIFIER.pattern}|\b(?:and|pi|[ap]\.?m|{_MONTH})\b", re.IGNORECASE)

# Text that would parse as arithmetic: a time, a date, a range or a score, a version, or a code such as B12.
_LABEL = re.compile(
    r"\d{1,2}:\d\d ?[aApP]\.? ?[mM]\.?|\d+(?: ?- ?\d+)+|\d+(?:/\d+){2}|\d+(?:\.\d+){2,}|[A-Z]+\d[A-Za-z\d]*"
)
_ATOM = re.compile(r"(?:\\sqrt ?)?\d+(?:\.\d+)?|\\(?:pi|infty)\b|(?<![\\a-zA-Z])[a-ch-z](?![a-zA-Z\d])")
_TERM = r"#(?: ?\^ ?#)?+ ?+"
_SUM = rf" ?+-?+ ?+{_TERM}(?:[-+*/]?+ ?+{_TERM})*+"
_COMPOUND = re.compile(rf"\\frac\{{{_SUM}\}}\{{{_SUM}\}}|\\sqrt ?\{{{_SUM}\}}|\({_SUM}\)|(?<=\^)\{{{_SUM}\}}")


def read_form(answer: str, *, thousands: bool = True) -> Form:
    """Raises `ValueError` if the answer is malformed. Without `thousands`, "1,200" is a list of two numbers."""
    if len(answer) > MAX_LENGTH:
        raise ValueError(f"it has more than {MAX_LENGTH} characters")
    text = plain(_without_units(tidy(answer)))
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    if thousands and not text.startswith(("(", "[", r"\{")):
        joined = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
        text = text if "," in joined.replace(", ", "") else joined
    return _read_list(text)


def is_words(value: str) -> bool:
    """Whether a single value is text. Up to three letters in alphabetical order, such as `abc`, may be variables."""
    if _LABEL.fullmatch(value):
        return True
    if re.search(r"[\\^_+*/]", value):
        return False
    words = re.findall(r"[^\W\d]{3,}", value)
    return any(len(word) > 3 or word.istitle() or list(word) != sorted(word) for word in words)


def is_elementary(value: str) -> bool:
    """Whether a value is well-formed school algebra, as most golds are. Parsing one takes a hundred times as long."""
    if re.search(r"#|\d +\d|\d{301}|\^ ?\\", value):
        return False
    shape, count = _ATOM.subn("#", value)
    while count:
        shape, count = _COMPOUND.subn("#", shape)
    return re.fullmatch(_SUM, shape) is not None


def _without_units(text: str) -> str:
    def drop_typeset(unit: re.Match[str]) -> str:
        follows_value = text[: unit.start()].rstrip().endswith((*"0123456789})°%", r"\pi"))
        name = unit[1].strip()
        return "" if follows_value and _UNIT_NAME.fullmatch(name) and not _NO_UNIT.search(name) else unit[0]

    if whole := TEXT.fullmatch(text):
        text = whole[1]
    if TEXT.match(text) and not re.search(r"\d", text):
        return text
    return _BARE_UNIT.sub(lambda unit: unit[0] if _NO_UNIT.search(unit[0]) else "", _TEXT_UNIT.sub(drop_typeset, text))


def _split(text: str, separator: str) -> list[str]:
    """The parts of `text` between separators that are outside all brackets, alternating with those separators."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"{_BRACKET}|(?P<separator>{separator})|\\.", text):
        depth += {"open": 1, "close": -1}.get(token.lastgroup or "", 0)
        if not 0 <= depth <= MAX_DEPTH:
            raise ValueError(f"its brackets do not pair up, or nest more than {MAX_DEPTH} deep")
        if token["separator"] and depth == 0:
            parts += [text[start : token.start()].strip(), token[0]]
            start = token.end()
    if depth:
        raise ValueError("a bracket is never closed")
    return [*parts, text[start:].strip()]


def _read_list(text: str) -> Form:
    values = [value for part in _split(text, "[,;]")[::2] for value in _both_signs(part)]
    items = tuple(map(_read_relation, values))
    return items[0] if len(items) == 1 else Unordered(items)


def _both_signs(text: str) -> list[str]:
    """A value once for each choice of its `\\pm`. A set spells out its own members."""
    if "±" not in text or r"\{" in text:
        return [text]
    if text.count("±") > MAX_SIGNS:
        raise ValueError(f"a value has more than {MAX_SIGNS} of \\pm")
    choices = (text.replace("±", sign, 1).replace("∓", other) for sign, other in ("+-", "-+"))
    return [value for choice in choices for value in _both_signs(choice)]


def _read_relation(text: str) -> Form:
    parts = _split(text, "[<>]=?|[=≠]")
    if len(parts) == 1:
        return _read_value(text)
    sides, signs = [_read_value(side) for side in parts[::2]], parts[1::2]
    if set(signs) == {"="} or signs == ["≠"]:
        return Relation(signs[0].replace("≠", "!="), tuple(sides))
    if set(signs) <= {">", ">="}:
        sides, signs = sides[::-1], [sign.replace(">", "<") for sign in reversed(signs)]
    if not set(signs) <= {"<", "<="} or len(signs) > 2:
        raise ValueError("its relations point different ways, or are too many")
    return _as_interval(sides, signs)


def _as_interval(sides: list[Form], signs: list[str]) -> Form:
    """Bounds on one variable as an interval. Any other inequality stays one."""
    if len(sides) == 2:
        is_variable = [isinstance(side, str) and re.fullmatch("[a-zA-Z]", side) is not None for side in sides]
        if is_variable[0] == is_variable[1] or re.search(
            r"\b[a-zA-Z]\b", re.sub(r"\d", " ", str(sides[is_variable[0]]))
        ):
            return Relation(signs[0], tuple(sides))
        if is_variable[0]:
            sides, signs = [r"-\infty", *sides], ["<", *signs]
        else:
            sides, signs = [*sides, r"\infty"], [*signs, "<"]
    elif not (isinstance(sides[1], str) and NAME.fullmatch(sides[1])):
        raise ValueError("it bounds something other than a variable")
    return Ordered({"<": "(", "<=": "["}[signs[0]] + {"<": ")", "<=": "]"}[signs[1]], (sides[0], sides[2]))


def _read_value(text: str) -> Form:
    if not text:
        raise ValueError("a value is missing")
    if matrix := _MATRIX.fullmatch(text):
        return _read_matrix(matrix["cells"], matrix["factor"].strip())
    if group := re.fullmatch(r"(\\\{|[(\[{])(.*?)(\\\}|[)\]}])", text):
        opening, inside, closing = group.groups()
        try:
            parts = _split(inside, "[,;]")[::2]
        except ValueError:  # The first bracket closes before the last, as in (a+1)(b+2).
            return text
        if opening.endswith("{") and closing.endswith("}"):
            return _read_list(inside) if inside.strip() else Unordered(())
        if len(parts) > 1:
            return Ordered(opening + closing, tuple(map(_read_relation, parts)))
    if len(terms := _split(text, ":")[::2]) > 1 and not re.search(r"\d:\d\d ?[aApP]", text):
        return Ordered(":", tuple(terms))
    return text


def _read_matrix(cells: str, factor: str) -> Form:
    scale = "{}" if not factor else "-({})" if factor == "-" else None
    rows = [
        tuple(scale.format(cell) if scale else f"({factor})*({cell})" for cell in _split(row, "&")[::2])
        for row in _split(cells, r"\\\\")[::2]
        if row
    ]
    if all(len(row) == 1 for row in rows):
        return Ordered("()", tuple(row[0] for row in rows))
    return Ordered("matrix", tuple(Ordered("row", row) for row in rows))
