"""Knights and knaves: tell who is truthful from what each says of the others (Xie et al. 2024)."""

import functools
import random
from collections.abc import Generator as Search
from collections.abc import Hashable, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from etude.core.records import Row, Split, Verdict
from etude.data.cells import structured
from etude.data.sources import Hub
from etude.tasks.tagged import Generator, PuzzleTask, ask_for, split_of
from etude.verifiers import puzzles

_NAMES = ("Ada", "Bruno", "Cleo", "Dev", "Esme", "Finn", "Gita", "Hugo", "Ines", "Jonas", "Kira", "Luis", "Mei", "Noor")
_ROLES = {True: "knight", False: "knave"}
_SIZES = "+".join(f"{people}ppl" for people in range(2, 9))


class _Claim(NamedTuple):
    text: str
    worlds: int
    """Bit w is set if the claim is true in world w, where bit p of w says whether person p is a knight."""
    shape: str
    """What remains of the claim without the people it names."""


class KnightsGenerator(Generator):
    people: Annotated[int, Field(ge=2, le=10)] = 3
    """How many islanders speak. Every puzzle has one solution."""

    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row] | None:
        names = rng.sample(_NAMES, self.people)
        claims = [_claim(rng, names, speaker) for speaker in range(self.people)]
        fits = [~(claim.worlds ^ _worlds(self.people, speaker, True)) for speaker, claim in enumerate(claims)]
        worlds = functools.reduce(int.__and__, fits, (1 << 2**self.people) - 1)
        # Shapes survive renaming and reordering, so no held-out puzzle is a training one in disguise.
        if worlds.bit_count() != 1 or split_of(tuple(sorted(claim.shape for claim in claims)), one_in=5) != split:
            return None
        speeches = (
            f'{name} says, "{claim.text[0].upper()}{claim.text[1:]}."'
            for name, claim in zip(names, claims, strict=True)
        )
        quiz = (
            "Each islander is a knight, whose words are all true, or a knave, whose words are all false. "
            f"{' '.join(speeches)} Which is each of them?"
        )
        solution = [bool(worlds & _worlds(self.people, person, True)) for person in range(self.people)]
        return quiz, {"quiz": quiz, "names": names, "solution": solution, "cot_repeat_steps": list(_cases(names, fits))}


class KnightsAndKnaves(PuzzleTask):
    name: str = "knights_and_knaves"
    columns: ClassVar[tuple[str, ...]] = ("quiz", "names", "solution")
    instruction: ClassVar[str] = ask_for('a line for each person, "NAME is a knight" or "NAME is a knave",')
    partial_metric: ClassVar[str] = "per_person"
    hub: ClassVar[dict[Split, Hub]] = {
        "train": Hub("K-and-K/knights-and-knaves", "train", _SIZES),
        "test": Hub("K-and-K/knights-and-knaves", "test", _SIZES),
    }

    generate: KnightsGenerator | None = None
    """Makes problems here instead of loading them: true, or a table that sets their difficulty."""

    def prepare(self, row: Row, number: int) -> Row:
        return {**row, "names": structured(row["names"]), "solution": structured(row["solution"])}

    def check_row(self, row: Row) -> None:
        match row["names"], row["solution"]:
            case [_, *_] as names, [*roles] if len({str.casefold(name) for name in names}) == len(names) == len(roles):
                if all(role in (True, False) for role in roles):
                    return
        raise ValueError("'names' must be a list of different names, and 'solution' a list of as many true or false.")

    def question(self, row: Row) -> str:
        return str(row["quiz"])

    def solution(self, row: Row) -> str:
        lines = (f"{name} is a {_ROLES[role]}" for name, role in zip(row["names"], row["solution"], strict=True))
        return self.written("\n".join(lines), row.get("cot_repeat_steps"))

    def assess(self, completion: str, row: Row) -> Verdict:
        self.check_row(row)
        return puzzles.judge_knights(completion, row["names"], row["solution"])


@functools.cache
def _worlds(people: int, person: int, is_knight: bool) -> int:
    return sum(1 << world for world in range(2**people) if bool(world >> person & 1) == is_knight)


def _claim(rng: random.Random, names: Sequence[str], speaker: int) -> _Claim:
    def about(person: int) -> _Claim:
        is_knight = rng.random() < 0.5
        role = _ROLES[is_knight]
        shape = f"own {role}" if person == speaker else role
        return _Claim(f"{names[person]} is a {role}", _worlds(len(names), person, is_knight), shape)

    one, other = map(about, rng.sample(range(len(names)), 2))
    pair = " ".join(sorted((one.shape, other.shape)))
    return rng.choice(
        (
            one,
            _Claim(f"{one.text} and {other.text}", one.worlds & other.worlds, f"and {pair}"),
            _Claim(f"{one.text} or {other.text}, or both", one.worlds | other.worlds, f"or {pair}"),
            _Claim(f"if {one.text}, then {other.text}", ~one.worlds | other.worlds, f"if {one.shape} {other.shape}"),
            _Claim(f"{one.text} if and only if {other.text}", ~(one.worlds ^ other.worlds), f"iff {pair}"),
        )
    )


def _cases(names: Sequence[str], fits: Sequence[int], person: int = 0, worlds: int = -1) -> Search[str, None, bool]:
    """Tries the roles person by person, and returns whether they led to the solution.

    `fits` has, for each speaker, the worlds in which they could say what they say.
    """
    if person == len(names):
        yield "That fits what everyone says."
        return True
    for is_knight, role in _ROLES.items():
        left = worlds & _worlds(len(names), person, is_knight)
        if clashes := [name for name, fit in zip(names, fits, strict=True) if not fit & left]:
            yield f"If {names[person]} were a {role}, {clashes[0]} could not say that."
            continue
        yield f"Suppose that {names[person]} is a {role}."
        if (yield from _cases(names, fits, person + 1, left)):
            return True
        yield f"So {names[person]} is not a {role} here."
    return False
