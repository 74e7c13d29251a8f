"""The rule for maths answers: exact equality of value, in the gold's form.

Forms, numbers and words are compared here. Only expressions that are spelt differently go to a worker.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from etude.core.errors import EtudeError
from etude.sandbox.workers import LimitError, Workers
from etude.tasks.verifiers.answers import find_answers
from etude.tasks.verifiers.forms import NAME, Form, Ordered, Relation, Unordered, read_form
from etude.tasks.verifiers.numbers import asks_percentage, read_number, readings

SECONDS = 2.0
"""The CPU time in which an expression must be shown equal to the gold."""
MEMORY = 1 << 30

_workers = Workers(
    "etude.tasks.verifiers.symbolic:holds", size=min(os.cpu_count() or 1, 8), seconds=SECONDS, memory=MEMORY
)

_IN_BASE = re.compile(r"\(?(-?[\dA-F][\dA-F.]*)\)?_(?:\{ ?(\d+) ?\}|(\d+))")
_LETTERS = re.compile(r"\(? ?([a-zA-Z]+) ?\)?")
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")
_CLOCK = re.compile(r"\d{1,2}:\d\d ?[aApP]\.? ?[mM]\.?")


def is_correct(completion: str, gold: str, question: str = "") -> bool:
    """Whether the completion's final answer equals `gold`. Raises if the gold is unreadable or a worker is broken."""
    _readable_gold(gold)
    answers = find_answers(completion)
    return bool(answers) and all(equal(answer, gold, question) for answer in answers)


def equal(answer: str, gold: str, question: str = "") -> bool:
    """Whether a bare answer equals `gold`. The question tells whether a percent sign or a base is in place."""
    expected = _readable_gold(gold)
    value = read_number(expected) if isinstance(expected, str) else None
    if value is not None and _PROSE.search(answer) and value in readings(answer, question):
        return True  # a number among words, such as "She has 18 left"
    try:
        forms = dict.fromkeys(read_form(answer, thousands=thousands) for thousands in (True, False))
        return any(_Comparison(question).same(expected, form) for form in forms)
    except (ValueError, LimitError):
        return False


def read_gold(gold: str) -> Form:
    """The gold's form. This much of it can be checked without a worker."""
    try:
        return read_form(gold)
    except ValueError as error:
        raise EtudeError(f"The gold answer {gold[:80]!r} cannot be read: {error}.") from None


@functools.lru_cache(maxsize=1 << 16)
def _readable_gold(gold: str) -> Form:
    form = read_gold(gold)
    for value in _values(form):
        is_literal = _numbers(value) or _is_words(value) or _IN_BASE.fullmatch(value) or _LETTERS.fullmatch(value)
        if not (is_literal or _holds("readable", value, "")):
            raise EtudeError(f"The gold answer {gold[:80]!r} cannot be read: {value[:80]!r} is no expression.")
    return form


@functools.lru_cache(maxsize=1 << 16)
def _holds(check: str, gold: str, answer: str) -> bool:
    return bool(_workers(check, gold, answer))


@dataclass(frozen=True)
class _Comparison:
    question: str

    def same(self, gold: Form, answer: Form) -> bool:
        match gold, answer:
            case Relation(), Relation() if self._same_relation(gold, answer):
                return True
            case Relation("=", (left, right)), Relation("=", (other, *_)) if _rival_names(left, other):
                return False
            case Relation("=", (left, *_, right)), _ if _is_name(left):
                return self.same(right, answer)
            case Relation(), _:
                return False
            case _, Relation("=", sides):
                # Every link of a chain must hold, or "1 + 1 = 18" would pass for 18.
                return all(self.same(gold, side) for side in sides[_is_name(sides[0]) :])
            case Unordered(expected), Unordered(found):
                return self._same_unordered(expected, found)
            case Ordered(brackets, expected), Ordered(others, found):
                return brackets == others and self._same_ordered(expected, found)
            case (Ordered("()", expected), Unordered(found)) | (Unordered(expected), Ordered("()", found)):
                return (_names_each(expected) or _names_each(found)) and self._same_ordered(expected, found)
            case str(), Ordered(":", (str(top), str(bottom))):
                return self._same_value(gold, f"({top})/({bottom})")
            case str(), str():
                return self._same_value(gold, answer)
        return False

    def _same_ordered(self, gold: Sequence[Form], answer: Sequence[Form]) -> bool:
        return len(gold) == len(answer) and all(map(self.same, gold, answer))

    def _same_unordered(self, gold: Sequence[Form], answer: Sequence[Form]) -> bool:
        # A repeat says nothing new, unless the gold counts its roots with multiplicity.
        unmatched = list(dict.fromkeys(answer) if len(set(gold)) == len(gold) else answer)
        if len(gold) != len(unmatched):
            return False
        for item in gold:
            match = item if item in unmatched else next((other for other in unmatched if self.same(item, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_relation(self, gold: Relation, answer: Relation) -> bool:
        """Whether one is the other with terms moved across, or scaled."""
        match gold.sides, answer.sides:
            case (str(left), str(right)), (str(other_left), str(other_right)) if gold.sign == answer.sign:
                check = "multiple" if gold.sign in ("=", "!=") else "positive multiple"
                return gold == answer or _holds(check, f"({left})-({right})", f"({other_left})-({other_right})")
        return False

    def _same_value(self, gold: str, answer: str) -> bool:
        if _is_words(gold) or (_LETTERS.fullmatch(gold) and _LETTERS.fullmatch(answer)):
            if _spelling(gold) == _spelling(answer):
                return True
            if _is_words(gold):
                return False
        if _IN_BASE.fullmatch(gold) or _IN_BASE.fullmatch(answer):
            return self._same_in_base(gold, answer)
        expected, found = _numbers(gold), _numbers(answer, percent_is_unit=asks_percentage(self.question))
        if expected and found:
            return bool(found & (_numbers(gold, percent_is_unit=False) if "%" in answer and "%" in gold else expected))
        return gold == answer or _holds("equal", gold, answer)

    def _same_in_base(self, gold: str, answer: str) -> bool:
        (digits, base), (other_digits, other_base) = _digits_and_base(gold), _digits_and_base(answer)
        is_asked = other_base == "10" or re.search(rf"base\W*{other_base}\b", self.question, re.IGNORECASE)
        return digits == other_digits and (other_base in (None, base) or (base is None and bool(is_asked)))


def _values(form: Form) -> Iterator[str]:
    match form:
        case str():
            yield form
        case Relation(sides=items) | Ordered(items=items) | Unordered(items=items):
            for item in items[isinstance(form, Relation) and _is_name(items[0]) :]:
                yield from _values(item)


def _numbers(value: str, *, percent_is_unit: bool = True) -> set[Fraction]:
    """What a plain number stands for, or nothing for any other value."""
    number = read_number(value.removesuffix("%").removesuffix("°"))
    if number is None:
        return set()
    if not value.endswith("%"):
        return {number}
    return {number / 100, number} if percent_is_unit else {number / 100}


def _is_words(value: str) -> bool:
    """Whether it is text. Up to three letters in alphabetical order, such as `abc`, are a product of variables."""
    if re.search(r"[\\^_+*/]", value):
        return False
    words = re.findall(r"[^\W\d]{3,}", value)
    return bool(_CLOCK.fullmatch(value)) or any(len(word) > 3 or list(word) != sorted(word) for word in words)


def _spelling(words: str) -> str:
    return re.sub(r"[ ()]|\.(?!\d)", "", words).casefold()


def _digits_and_base(value: str) -> tuple[str, str | None]:
    match = _IN_BASE.fullmatch(value)
    return (match[1], match[2] or match[3]) if match else (value, None)


def _is_name(form: Form) -> bool:
    if isinstance(form, Ordered):
        return all(map(_is_name, form.items))
    return isinstance(form, str) and NAME.fullmatch(form) is not None


def _rival_names(one: Form, other: Form) -> bool:
    """Whether they are different variables. `y = 5` is not `x = 5`, though `f(x) = 5` is `y = 5`."""
    return one != other and all(isinstance(name, str) and len(name) == 1 and name.isalpha() for name in (one, other))


def _names_each(items: Sequence[Form]) -> bool:
    """Whether each item gives the value of a different variable, as `x = 1, y = 2` does."""
    return len({item.sides[0] for item in items if isinstance(item, Relation)}) == len(items)
