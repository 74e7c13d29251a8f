"""Judges a program by a data set's tests, or by its output for given inputs. It only ever runs in the sandbox."""

import marshal
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from etude.core.errors import EtudeError
from etude.sandbox.programs import Sandbox, last_words
from etude.verifiers.harness.proof import signed_messages

_HARNESS = Path(__file__).with_name("harness")
_START_HARNESS = f"""
import sys
sys.path.append({str(_HARNESS.parent)!r})
import harness
sys.path.pop()
from harness.session import main
main()
"""

_INTEGER = re.compile(r"[+-]?[0-9]+")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,4})?")
_TOLERANCE = Decimal("1e-6")


@dataclass(frozen=True, slots=True)
class PassCount:
    passed: int
    total: int

    @property
    def correct(self) -> bool:
        return self.passed == self.total

    @property
    def share(self) -> float:
        return self.passed / self.total


def run_tests(sandbox: Sandbox, candidate: str, tests: str, prelude: str = "") -> PassCount:
    """Runs `prelude`, `candidate` and then `tests`: a script of asserts, or a pytest module that tests `solution`.

    A test is a `test_*` function, or a statement that asserts, at the top level or in a function called `check`.
    Raises if the sandbox or the tests themselves are broken.
    """
    if not re.search("assert|raise", tests):
        raise EtudeError("The row's tests assert nothing, so any program would pass them.")
    try:
        return _count_passes(_reports(sandbox, candidate, tests, prelude))
    except _NotSetUpError:
        # A candidate can destroy the reports that precede it. If the tests can be set up without it, it did.
        _reports(sandbox, "", tests, prelude)
        return PassCount(0, 1)


class _NotSetUpError(EtudeError):
    pass


def _reports(sandbox: Sandbox, candidate: str, tests: str, prelude: str) -> list[str]:
    key = secrets.token_bytes(32)
    finished = sandbox.run(_START_HARNESS, marshal.dumps((key, prelude, candidate, tests)), readable=[_HARNESS])
    messages = signed_messages(finished.stdout, key)
    if not {"steps", "tests"} <= {message.split()[0] for message in messages}:
        raise _NotSetUpError(f"The tests could not be set up ({finished.status}). {last_words(finished.stderr)}")
    return messages


def _count_passes(messages: list[str]) -> PassCount:
    """Reads the harness's reports, which `harness.session` describes."""
    counts = {message.split()[0]: int(message.split()[1]) for message in messages if message[-1].isdigit()}
    total = counts["steps"] + counts["tests"]
    if total == 0:  # The asserts are all in helpers, so the script as a whole is the one test.
        return PassCount(int("loaded" in messages), 1)
    passed = len({message for message in messages if message.startswith("passed")})
    return PassCount(passed if "loaded" in messages else min(passed, total - 1), total)


def run_cases(
    sandbox: Sandbox, candidate: str, inputs: Sequence[str], outputs: Sequence[str], any_case: Collection[str] = ()
) -> PassCount:
    """Runs `candidate` as a script on each input, up to the first for which it fails or prints the wrong output.

    `any_case` lists, in lower case, the words that may be printed in any case.
    """
    if not inputs or len(inputs) != len(outputs):
        raise EtudeError(f"The row has {len(inputs)} inputs and {len(outputs)} outputs. It needs one or more pairs.")
    for passed, (given, expected) in enumerate(zip(inputs, outputs, strict=True)):
        finished = sandbox.run(candidate, given.encode())
        if finished.status != 0 or not same_output(finished.stdout.decode(errors="replace"), expected, any_case):
            return PassCount(passed, len(inputs))
    return PassCount(len(inputs), len(inputs))


def same_output(printed: str, expected: str, any_case: Collection[str] = ()) -> bool:
    """Compares word by word: integers exactly, and other numbers within 1e-6, absolute or relative."""
    words, golds = (
        [word.lower() if word.lower() in any_case else word for word in text.split()] for text in (printed, expected)
    )
    return len(words) == len(golds) and all(map(_same_word, words, golds))


def _same_word(word: str, gold: str) -> bool:
    if word == gold:
        return True
    if len(word) + len(gold) > 1000 or not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(gold)):
        return False
    if _INTEGER.fullmatch(gold):
        # Two integers must be spelled alike: 0011 is not 11 where the output is a string of bits.
        return not _INTEGER.fullmatch(word) and Decimal(word) == Decimal(gold)
    return abs(Decimal(word) - Decimal(gold)) <= _TOLERANCE * max(Decimal(1), abs(Decimal(gold)))
