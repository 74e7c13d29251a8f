"""The verifiers that a user's own rows can name."""

import re
import string
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from etude.core.errors import EtudeError
from etude.verifiers import maths, numbers
from etude.verifiers.answers import find_answer, last_box, unmarked_reply
from etude.verifiers.choices import find_choice

_DECIMAL_COMMA = re.compile(r"[-+$€]? ?(?![1-9]\d{0,2},\d{3}(?!\d))\d+(?:\.\d{3})*,\d+(?: ?[^\d,]*)?")
_ASKS_SEVERAL = re.compile(r"\b(?:commas?|(?:find|enter) all|list|solutions|roots|values)\b", re.IGNORECASE)
_NO_VALUE = re.compile(r"#?n/a|nan|null|#(?:div/0|value|ref|num|null|spill|error)!|#name\?", re.IGNORECASE)
_ACCOUNTING = re.compile(r"\([$€£]?\d+(?:\.\d+)?\)")


class Case(NamedTuple):
    """What a verifier needs of a row. `gold` is the right answer."""

    gold: str
    question: str
    options: Mapping[str, str]
    """Each label and its text, if the row lists choices."""


@dataclass(frozen=True)
class Builtin:
    """A verifier that `task.verifier` can name, once it is listed in `BUILTINS`."""

    instruction: str
    """Tells the model, in the prompt, how to mark its answer."""
    check: Callable[[Case], object]
    """Raises if no completion could be right."""
    is_correct: Callable[[str, Case], bool]
    answer: Callable[[str, Case], str | None] = lambda completion, case: find_answer(completion)


def _result(case: Case) -> str:
    """The gold, or the result of a gold that is a worked solution."""
    return last_box(case.gold) or case.gold.rpartition("####")[2].strip()


def _unambiguous(case: Case) -> str:
    """`_result`, unless a spreadsheet may have meant something else by it than LaTeX does."""
    if _DECIMAL_COMMA.fullmatch(case.gold) and not _ASKS_SEVERAL.search(case.question):
        raise EtudeError(
            f"The gold answer {case.gold[:80]!r} may be one number or two. "
            "Write a decimal with a point, as in 3.5, and a list with a space, as in 3, 5."
        )
    if _ACCOUNTING.fullmatch(case.gold):
        raise EtudeError(f"The gold answer {case.gold[:80]!r} may be negative. Write it without brackets.")
    if _NO_VALUE.fullmatch(case.gold):
        raise EtudeError(f"The gold answer {case.gold!r} marks a missing value. Fill it in or remove the row.")
    return _result(case)


def _options(case: Case) -> Mapping[str, str]:
    return case.options or dict.fromkeys("123456789" if case.gold.isdecimal() else string.ascii_uppercase[:10], "")


def _check_label(case: Case) -> None:
    if case.gold.upper() not in _options(case):
        raise ValueError(f"the answer {case.gold[:80]!r} is not one of the labels {', '.join(_options(case))}.")


def _choice(completion: str, case: Case) -> str | None:
    return find_choice(completion, _options(case))


def _is_exact(completion: str, case: Case) -> bool:
    """Leaves out what cannot be seen: the kind of white space, and how an accent is encoded."""
    gold = unicodedata.normalize("NFD", " ".join(case.gold.split()))
    offered = (" ".join(text.split()) for text in (find_answer(completion) or "", unmarked_reply(completion)))
    # Decomposing never shortens a text, and its time grows with the square of a run of accents.
    return any(len(text) <= len(gold) and unicodedata.normalize("NFD", text) == gold for text in offered)


_BOX = "Put your final answer in \\boxed{}."

BUILTINS = {
    "math": Builtin(
        _BOX,
        lambda case: case.gold.isdecimal() or maths.read_gold(_unambiguous(case)),
        lambda completion, case: maths.is_correct(completion, _unambiguous(case), case.question),
    ),
    "number": Builtin(
        _BOX,
        lambda case: case.gold.isdecimal() or numbers.read_gold(_unambiguous(case)),
        lambda completion, case: numbers.is_correct(completion, _unambiguous(case), case.question),
    ),
    "exact": Builtin("Put your final answer between <answer> and </answer>.", lambda case: None, _is_exact),
    "choice": Builtin(
        'End with "The answer is" and the label of your choice.',
        _check_label,
        lambda completion, case: _choice(completion, case) == case.gold.upper(),
        _choice,
    ),
}
