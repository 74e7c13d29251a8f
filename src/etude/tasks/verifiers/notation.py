"""Removes what is only typography from an answer, so that each verifier reads one spelling."""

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
