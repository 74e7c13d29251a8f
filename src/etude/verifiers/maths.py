"""The rule for maths answers: exact equality of value, in the gold's form, and worked out as far as the gold is.

Forms, numbers and words are compared here. Only expressions that are spelt differently go to a worker.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from etude.core.errors import EtudeError
from etude.sandbox.workers import LimitError, Workers
from etude.verifiers.answers import find_answers
from etude.verifiers.forms import NAME, Form, Ordered, Relation, Unordered, is_elementary, is_words, read_form
from etude.verifiers.notation import is_copy, occurs
from etude.verifiers.numbers import asks_percentage, is_worked_out, read_number, readings

SECONDS = 2.0
"""The CPU time in which an expression must be shown equal to the gold."""
MEMORY = 1 << 30

_workers = Workers("etude.verifiers.symbolic:holds", size=min(os.cpu_count() or 1, 8), seconds=SECONDS, memory=MEMORY)

_IN_BASE = re.compile(r"\(?(-?[\dA-F][\dA-F.]*)\)?_(?:\{ ?(\d+) ?\}|(\d+))")
_LETTERS = re.compile(r"\(? ?([a-zA-Z]+) ?\)?")
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-df-hj-zA-Z]")
_USUAL_VARIABLES = "abcd mn pqr uvw xyz"
_ASKS_FACTORS = re.compile(r"\bfactor(?:i[sz]e|ed|i[sz]ation)?\b", re.IGNORECASE)
_ASKS_EXPANSION = re.compile(r"\b(?:expand|distribute|multiply)", re.IGNORECASE)
_ASKS_PRODUCT = re.compile(r"\b(?:simplif|product|standard form)", re.IGNORECASE)
_BRACKETED = re.compile(r"\(([^()]+)\)")


def is_correct(completion: str, gold: str, question: str = "") -> bool:
    """Whether the completion's final answer equals `gold`. Raises if the gold is unreadable or a worker is broken."""
    read_gold(gold)
    answers = find_answers(completion)
    return bool(answers) and all(equal(answer, gold, question) for answer in answers)


def equal(answer: str, gold: str, question: str = "") -> bool:
    """Whether a bare answer equals `gold`. The question tells whether a percent sign or a base is in place."""
    expected = read_gold(gold)
    value = read_number(expected) if isinstance(expected, str) else None
    if value is not None and _PROSE.search(answer) and value in readings(answer, question):
        return is_worked_out(answer, gold, question)  # a number among words, such as "She has 18 left"
    try:
        forms = dict.fromkeys(read_form(answer, thousands=thousands) for thousands in (True, False))
        return any(_Comparison(question).same(expected, form) for form in forms)
    except (ValueError, LimitError):
        return False


@functools.lru_cache(maxsize=1 << 16)
def read_gold(gold: str) -> Form:
    """The gold's form. Raises if one of its values is neither a number, words nor an expression."""
    try:
        form = read_form(gold)
        for value in _values(form):
            is_literal = _numbers(value) or is_words(value) or _IN_BASE.fullmatch(value) or _LETTERS.fullmatch(value)
            if not (is_literal or is_elementary(value) or _holds("readable", value, "")):
                raise ValueError(f"{value[:80]!r} is no expression")
    except (ValueError, LimitError) as error:
        raise EtudeError(f"The gold answer {gold[:80]!r} cannot be read: {error}. Mend it or remove the row.") from None
    return form


@functools.lru_cache(maxsize=1 << 16)
def _holds(check: str, gold: str, answer: str) -> bool:
    return bool(_workers(check, gold, answer))


@dataclass(frozen=True)
class _Comparison:
    question: str
    is_result: bool = True
    """False for a step on the way to the result, which need not be worked out."""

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
                links, step = sides[_is_name(sides[0]) :], replace(self, is_result=False)
                return all(step.same(gold, link) for link in links) and any(self.same(gold, link) for link in links)
            case Unordered(expected), Unordered(found):
                return self._same_unordered(expected, found)
            case Ordered(brackets, expected), Ordered(others, found):
                return brackets == others and self._same_ordered(expected, found)
            case (Ordered("()", expected), Unordered(found)) | (Unordered(expected), Ordered("()", found)):
                return (_names_each(expected) or _names_each(found)) and self._same_ordered(expected, found)
            case str(), Ordered(":", (str(top), str(bottom))):
                return self._same_value(gold, rf"\frac{{{top}}}{{{bottom}}}")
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
                is_symmetric = gold.sign in ("=", "!=")
                if is_symmetric and _is_name(left) and (left in answer.sides or not _VARIABLE.search(right)):
                    # The gold is solved for a variable, so "2x = 10" does not pass for "x = 5".
                    values = {other_left: other_right, other_right: other_left}
                    return left in values and self.same(right, values[left])
                check = "multiple" if is_symmetric else "positive multiple"
                is_same = gold == answer or _holds(check, f"({left})-({right})", f"({other_left})-({other_right})")
                given, solved = other_left + gold.sign + other_right, left + gold.sign + right
                return is_same and not is_copy(given, solved, self.question)
        return False

    def _same_value(self, gold: str, answer: str) -> bool:
        is_text = is_words(gold) or self._is_short_word(gold)
        if (is_text or (_LETTERS.fullmatch(gold) and _LETTERS.fullmatch(answer))) and _spelling(gold) == _spelling(
            answer
        ):
            return True
        if is_text:
            return False
        if _IN_BASE.fullmatch(gold) or _IN_BASE.fullmatch(answer):
            return self._same_in_base(gold, answer)
        expected, found = _numbers(gold), _numbers(answer, percent_is_unit=asks_percentage(self.question))
        if expected and found:
            expected = _numbers(gold, percent_is_unit=False) if "%" in answer and "%" in gold else expected
            return bool(found & expected) and (not self.is_result or is_worked_out(answer, gold, self.question))
        return gold == answer or (_holds("equal", gold, answer) and (not self.is_result or self._is_done(gold, answer)))

    def _is_done(self, gold: str, answer: str) -> bool:
        """Whether an expression that equals the gold leaves no work undone that the gold has done."""
        question, check, bracketed = self.question, "worked out", _BRACKETED.findall(answer)
        if _ASKS_EXPANSION.search(question):
            check = "expanded"
        elif not question or _ASKS_PRODUCT.search(question) or any(occurs(part, question) for part in bracketed):
            check = "multiplied out"
        is_unfactored = _ASKS_FACTORS.search(question) and not _holds("factored", gold, answer)
        return not (is_copy(answer, gold, question) or is_unfactored) and _holds(check, gold, answer)

    def _is_short_word(self, gold: str) -> bool:
        """Whether a few letters are a word, such as `no`, and not a product of variables, such as `xy`."""
        if not (letters := _LETTERS.fullmatch(gold)) or len(letters[1]) == 1:
            return False
        variables = set(re.findall(r"(?<![\\a-zA-Z])[a-z](?![a-zA-Z])", self.question))
        return not (letters[1] in _USUAL_VARIABLES or variables.issuperset(letters[1]))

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
