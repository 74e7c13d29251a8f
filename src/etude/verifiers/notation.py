"""Gives an answer one spelling, without its typography, and tells whether it only repeats the question."""

import functools
import itertools
import re

_SIGNS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": "*",
        "\N{MIDDLE DOT}": "*",
        "\N{DOT OPERATOR}": "*",
        "\N{ASTERISK OPERATOR}": "*",
        "÷": "/",
        "\N{FRACTION SLASH}": "/",
        "\N{DIVISION SLASH}": "/",
        "²": "^2",
        "³": "^3",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        "~": " ",
        "\N{FULLWIDTH FULL STOP}": ".",
        **{chr(ord("\N{FULLWIDTH DIGIT ZERO}") + digit): str(digit) for digit in range(10)},
    }
)
_BRACED = r"(?:[^{}]|\{[^{}]*+\})*+"  # what a pair of braces holds, with one more level inside
_ARGUMENT = rf"\s*+(\{{{_BRACED}\}}|\\[a-zA-Z]++|\w)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"```[a-z]{1,9}\n|`", ""),
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ""),  # LaTeX's thousands separators
        # A matrix's row break is matched first, so that its second backslash begins no command.
        (r"(\\\\)(?:\[[\d.]{1,5}[a-z]{2}\])?|\\[,;:! ]|\\q?quad\b|\\[()\[\]]|\\?\$|[€£¥₹]", r"\1 "),
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf)(?![a-zA-Z])", ""),
        (rf"\\(?:text)?color ?\{{\w++\}} ?(?:\{{({_BRACED})\}})?", r"\1"),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\(?:times|cdot|ast)(?![a-zA-Z])", "*"),
        (r"\\div(?![a-zA-Z])", "/"),
        (r"\^\s*+(?:\\circ|\{\s*+\\circ\s*+\})|\\(?:text)?degree\b", "°"),
        (r"\\%", "%"),
        (r"(?<![\w)}*])\*\*(?=\S)([^\n]{1,200}?)\*\*(?![\w(])", r"\1"),  # Markdown's bold, not a power
        (r"\s+", " "),
    )
]
_FRACTION = re.compile(rf"\\frac{_ARGUMENT}{_ARGUMENT}")
_LEAD_IN = re.compile(r"(?:(?:so|thus|therefore),? )?(?:the )?(?:final |correct )?answer(?: is:?|:) ?", re.IGNORECASE)

TEXT = re.compile(rf"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf)|mbox|boldsymbol) ?\{{({_BRACED})\}}")
"""A command that only chooses a typeface, and its argument."""


def tidy(answer: str) -> str:
    """One line of LaTeX without delimiters, sizing, currency signs, a lead-in or a closing full stop."""
    text = answer.translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _FRACTION.sub(lambda match: rf"\frac{_braced(match[1])}{_braced(match[2])}", text).strip()
    if lead_in := _LEAD_IN.match(text):
        text = text[lead_in.end() :]
    return text if text.endswith("..") else text.removesuffix(".").strip()


def plain(answer: str) -> str:
    """`tidy`, and with no typeface commands."""
    return " ".join(TEXT.sub(r" \1 ", TEXT.sub(r" \1 ", tidy(answer))).split())


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


# Tells an answer that repeats the question from one that was worked out. Both equal the gold in value.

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
