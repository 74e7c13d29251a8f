"""Countdown: make a target from a few numbers with + - * /, using each once."""

import itertools
import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from etude.core.records import Row, Split, Verdict
from etude.data.sources import Hub
from etude.tasks.tagged import Generator, PuzzleTask, ask_for, split_of
from etude.verifiers import puzzles

_MOST_SOLVED = 4  # A search over more numbers is too slow to run whenever a problem is drawn.
_HELD_OUT_OF_HUB = 500  # one set of numbers in this many


class _Term(NamedTuple):
    value: int
    expression: str
    steps: tuple[str, ...] = ()


class CountdownGenerator(Generator):
    numbers: Annotated[int, Field(ge=2, le=8)] = 3
    """How many numbers a problem gives."""
    largest: Annotated[int, Field(ge=5, le=10**6)] = 100
    """The largest number given, and the largest target."""

    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row] | None:
        numbers = [rng.randint(1, self.largest) for _ in range(self.numbers)]
        if split_of(tuple(sorted(numbers)), one_in=5) != split:
            return None
        terms = _terms(numbers)
        while len(terms) > 1:
            rng.shuffle(terms)
            terms = [*terms[2:], rng.choice(list(_combined(*terms[:2])))]
        target, expression, steps = terms[0]
        row = {"nums": numbers, "target": target, "expression": expression, "steps": list(steps)}
        return ((*sorted(numbers), target), row) if 0 < target <= self.largest else None


class Countdown(PuzzleTask):
    """Rows have `nums` and `target`, as on the hub, or `input` and `output`, as in d1's test file."""

    name: str = "countdown"
    instruction: ClassVar[str] = ask_for("only the expression")
    hub: ClassVar[dict[Split, Hub]] = dict.fromkeys(("train", "test"), Hub("Jiayi-Pan/Countdown-Tasks-3to4"))

    generate: CountdownGenerator | None = None
    """Makes problems here instead of loading them: true, or a table that sets their difficulty."""

    def header_names(self) -> tuple[str, ...]:
        return "nums", "target", "input", "output"

    def keep(self, row: Row, split: Split) -> bool:
        """The hub has one split. Its rows of three numbers are the benchmark's, and a few of them are held out."""
        if not self.is_undivided(split) or "input" in row:
            return True
        numbers, _ = _problem(row)
        return len(numbers) == 3 and split_of(tuple(sorted(numbers)), one_in=_HELD_OUT_OF_HUB) == split

    def question(self, row: Row) -> str:
        numbers, target = _problem(row)
        return f"Make {target} from {', '.join(map(str, numbers))} with + - * / and brackets. Use each number once."

    def solution(self, row: Row) -> str | None:
        numbers, target = _problem(row)
        if row.get("expression") and isinstance(row.get("steps"), list):
            return self.written(row["expression"], row["steps"])
        found = _solve(_terms(numbers), target) if len(numbers) <= _MOST_SOLVED else None
        return self.written(found.expression, list(found.steps)) if found else None

    def assess(self, completion: str, row: Row) -> Verdict:
        return Verdict.of(puzzles.solves_countdown(completion, *_problem(row)))


def _problem(row: Row) -> tuple[list[int], int]:
    numbers, target = (row["input"], row["output"]) if "input" in row else (row["nums"], row["target"])
    given = numbers.strip("[] ").replace(",", " ").split() if isinstance(numbers, str) else numbers
    if not (isinstance(given, list | tuple) and given and all(str(number).strip().isdecimal() for number in given)):
        raise ValueError(f"the numbers must be a list of whole numbers, not {numbers!r:.80}.")
    if any(int(number) >= 10**puzzles.MAX_DIGITS for number in given):
        raise ValueError(f"a number has more than {puzzles.MAX_DIGITS} digits, so no answer could use it.")
    if not str(target).strip().removeprefix("-").isdecimal():
        raise ValueError(f"the target must be an integer, not {target!r:.80}.")
    return list(map(int, given)), int(target)


def _terms(numbers: Sequence[int]) -> list[_Term]:
    return [_Term(number, str(number)) for number in numbers]


def _combined(one: _Term, other: _Term) -> Iterator[_Term]:
    """Every whole number that two terms make."""
    low, high = sorted((one, other))
    values = {"+": high.value + low.value, "-": high.value - low.value, "*": high.value * low.value}
    if low.value and high.value % low.value == 0:
        values["/"] = high.value // low.value
    left, right = (f"({term.expression})" if term.steps else term.expression for term in (high, low))
    for sign, value in values.items():
        step = f"{high.value} {sign} {low.value} = {value}"
        yield _Term(value, f"{left} {sign} {right}", (*high.steps, *low.steps, step))


def _solve(terms: list[_Term], target: int) -> _Term | None:
    if len(terms) == 1:
        return terms[0] if terms[0].value == target else None
    for first, second in itertools.combinations(range(len(terms)), 2):
        rest = [term for index, term in enumerate(terms) if index not in (first, second)]
        for term in _combined(terms[first], terms[second]):
            if found := _solve([*rest, term], target):
                return found
    return None
