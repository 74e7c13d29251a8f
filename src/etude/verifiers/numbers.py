"""The rule for answers that are one number: read it exactly on each side, and compare the values."""

import math
import re
from fractions import Fraction

from etude.core.errors import EtudeError
from etude.verifiers.answers import find_answers
from etude.verifiers.notation import is_copy, plain, symbols

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,99}(?!\d)|\d{1,300}+)(?:\.\d{1,300}+)?|\.\d{1,300}+)"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?:(?P<whole>\d{{1,300}}+)\ ?)?\\frac\{{\ ?(?P<top>-?{_DECIMAL})\ ?\}}\{{\ ?(?P<bottom>-?{_DECIMAL})\ ?\}}
      | (?:(?P<units>\d{{1,300}}+)\ )?(?P<over>{_DECIMAL})\ ?/\ ?(?P<under>{_DECIMAL})
      | (?P<decimal>{_DECIMAL})(?:(?:[eE]|\ ?\*\ ?10\^)(?P<power>[-+]?\d{{1,3}}|\{{[-+]?\d{{1,3}}\}}))?
    )""",
    re.VERBOSE | re.ASCII,
)
_WORDS_BEFORE = re.compile(r"(?:[^\W\d]|[ ,.:='\"\u2019*#(\[]|(?<=\w)-(?=[^\W\d]))*+")
_WORDS_AFTER = re.compile(r"(?:[^\W\d](?: ?\^\{?[23]\}?)?|[ ,.'\"\u2019*()\[\]%°]|[-/](?= ?[^\W\d])|(?<=[a-z])!)*+")
_BOUND = re.compile(r"\b(?:(?<!left )over|under|above|below|up to) ?$", re.IGNORECASE)
_WHOLE_HOUR = re.compile(r"(?<=\d):00(?= ?[ap]\.?m\b)", re.IGNORECASE)
_VARIABLE = re.compile(r"[ */(-]*+[abeijknxyzπ](?![\w.])(?! [a-z]{2})")

SCALES = {
    "percent": Fraction(1, 100),
    "dozen": Fraction(12),
    "hundred": Fraction(100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
_SCALE = re.compile(rf" ?(%|(?:{'|'.join(SCALES)})(?=s?\b))s?", re.IGNORECASE)
_ASKS_PERCENTAGE = re.compile(r"(?<![\d\\])(?<!\d )\\?(?:percent|%)|probability|chance|likel", re.IGNORECASE)
_ASKS_NOTATION = re.compile(r"decimal|fraction|percent|mixed number|scientific|standard form", re.IGNORECASE)

QUALIFIER = re.compile(
    r"\b(?:sqrt|sin|cos|tan|log|ln|exp|pi|wrong|incorrect"
    r"|or|not|never|cannot|except|than|least|most|between|maybe|perhaps|possibly|plus|minus|negative|squared|cubed"
    r"|factorial|root|twice|half|halves|thirds?|fourths?|tenths?|hundredths?|two|three|four|five|six|seven|eight|nine"
    rf"|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|(?:{'|'.join(SCALES)})s?)\b|n't\b|%",
    re.IGNORECASE,
)
"""Words beside a number that hedge it or change its value, and so are no unit."""


def read_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else: a decimal, a fraction or a mixed number."""
    match = _NUMBER.fullmatch(text.strip())
    return _value(match) if match else None


def readings(answer: str, question: str = "") -> set[Fraction]:
    """What an answer of one number among words, such as "$18 a day", can stand for. Empty for any other answer.

    "18%" is 0.18, and also 18 if the question asks for a percentage. "Million" and its like work the same way.
    """
    text = _WHOLE_HOUR.sub("", plain(answer))
    match = _NUMBER.search(text)
    if match is None or (value := _value(match)) is None:
        return set()
    before, after = text[: match.start()], text[match.end() :]
    values = {value}
    if scale := _SCALE.match(after):
        word, after = scale[1].lower().replace("%", "percent"), after[scale.end() :]
        is_unit = asks_percentage(question) if word == "percent" else word in question.lower()
        values = {value * SCALES[word], value} if is_unit else {value * SCALES[word]}
    is_alone = _WORDS_BEFORE.fullmatch(before) and _WORDS_AFTER.fullmatch(after) and not _VARIABLE.match(after)
    return values if is_alone and not (_BOUND.search(before) or QUALIFIER.search(f"{before} {after}")) else set()


def asks_percentage(question: str) -> bool:
    return _ASKS_PERCENTAGE.search(question) is not None


def is_worked_out(answer: str, gold: str, question: str) -> bool:
    """Whether a number that equals the gold is a result, and not what the question gave to divide or to rewrite."""
    found, expected = _NUMBER.search(plain(answer)), _NUMBER.search(plain(gold))
    if not (found and expected) or sorted(symbols(found[0])) == sorted(symbols(expected[0])):
        return True
    if top := found["top"] or found["over"]:
        terms = [term.lstrip("-") for term in (top, found["bottom"] or found["under"])]
        numerator, denominator = (Fraction(term.replace(",", "")) for term in terms)
        if "." in "".join(terms) or math.gcd(int(numerator), int(denominator)) > 1:
            given = [symbols(term)[0] in symbols(question) for term in terms]
            if all(given) or (any(given) and numerator % denominator == 0):
                return False
    return not ((found["power"] or _ASKS_NOTATION.search(question)) and is_copy(found[0], expected[0], question))


def read_gold(gold: str) -> set[Fraction]:
    """The values that count as `gold`, which is a number or a worked answer that ends in `#### number`."""
    text = gold.rpartition("####")[2]
    if values := readings(text, question="percent"):
        return values
    raise EtudeError(f"The gold answer {text.strip()[:80]!r} is not one number.")


def is_correct(completion: str, gold: str, question: str = "") -> bool:
    """Whether the completion's final answer is the number `gold`."""
    values = read_gold(gold)
    answers = find_answers(completion)
    return bool(answers) and all(
        values & readings(answer, question) and is_worked_out(answer, gold.rpartition("####")[2], question)
        for answer in answers
    )


def _value(match: re.Match[str]) -> Fraction | None:
    def part(*names: str, default: int) -> Fraction:
        text = next((match[name] for name in names if match[name]), None)
        return Fraction(text.replace(",", "").strip("{}") if text else default)

    denominator = part("bottom", "under", default=1)
    if denominator == 0:
        return None
    value = part("whole", "units", default=0) + part("top", "over", "decimal", default=0) / denominator
    value *= Fraction(10) ** int(part("power", default=0))
    return -value if match["sign"] == "-" else value
