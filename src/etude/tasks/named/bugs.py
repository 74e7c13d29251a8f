"""One-line bugs, made here, that a very small agent can learn to repair."""

import functools
import operator
import random
import shlex
from collections.abc import AsyncIterator, Hashable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import ClassVar

from pydantic import Field, PositiveInt

from etude.core.environment import Call, Limits, Message, Reply
from etude.core.randomness import derive_seed
from etude.core.records import Problem, Row, Split, Verdict
from etude.data.cells import text_in
from etude.envs.swe.agent import Agent
from etude.sandbox.backends import NO_MOUNTS, Backend, Bubblewrap, Image, Mounts
from etude.sandbox.session import Session
from etude.tasks.problems import digest
from etude.tasks.repair import RepairTask
from etude.tasks.tagged import Generator

OPERATIONS = {
    "+": (operator.add, ("add", "sum", "give the total")),
    "-": (operator.sub, ("subtract", "take away", "give the difference")),
    "*": (operator.mul, ("multiply", "scale", "give the product")),
    "%": (operator.mod, ("wrap", "reduce modulo", "give the remainder")),
    "<": (operator.lt, ("test if less", "say if smaller", "check for below")),
    ">": (operator.gt, ("test if more", "say if larger", "check for above")),
}
# A template is a function's shape. None holds an operator of its own, so one substitution repairs any of them.
TEMPLATES: dict[Split, tuple[str, ...]] = {
    "train": (
        "def f({a},{b}):\n return {a}{op}{b}",
        "def f({a}, {b}):\n  return {a} {op} {b}",
        "def f({a},{b}): return ({a}{op}{b})",
        "def f({a},{b}):\n r={a}{op}{b}\n return r",
        "def f({a}, {b}):\n return int({a} {op} {b})",
        "def f({a},{b}):\n {a}={a} {op} {b}\n return {a}",
        "def f({a},{b}):\n return [{a}{op}{b}][0]",
        "def f({a},{b}):\n r={b}\n return {a} {op} r",
        "f=lambda {a},{b}:{a}{op}{b}",
        "f = lambda {a}, {b}: ({a} {op} {b})",
        "f=lambda {a},{b}: int({a}){op}{b}",
        "g=lambda {a},{b}:{a} {op} {b}\nf=g",
    ),
    "test": (
        "def f({a}, {b}):\n r = ({a} {op} {b})\n return r",
        "def f({a},{b}): return {a}{op}int({b})",
        "def g({a},{b}):\n return {a}{op}{b}\nf=g",
        "f = lambda {a},{b}: [{a} {op} {b}][0]",
    ),
}
_COUNTERPARTS = dict(zip("+-*%<>", "-+%*><", strict=True))
_NAMES = ("ab", "xy", "mn", "pq", "uv", "ij")
_INPUTS = ((17, 5), (3, 8), (6, 6), (-4, 7))
_PROBE = f"scope = {{}}; exec(open(0).read(), scope); print([int(scope['f'](*pair)) for pair in {_INPUTS}])"
_TEST_SECONDS = 20
_LONGEST_FILE = 4096
_REMEMBERED = 50_000


class BugGenerator(Generator):
    train: PositiveInt = 4096
    test: PositiveInt = 256

    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row]:
        template, names = rng.choice(TEMPLATES[split]), rng.choice(_NAMES)
        right, wrong = rng.sample(list(OPERATIONS), 2)
        issue = f"f.py should {rng.choice(OPERATIONS[right][1])}"
        source = template.format(a=names[0], b=names[1], op=wrong)
        return (issue, source), {"issue": issue, "source": source, "right": right, "wrong": wrong}


class Bugs(RepairTask):
    """A function of two numbers has the wrong operator. The issue says what it should do, and the file what it does.

    The submission is the file. It is run on fixed inputs, and the right results never enter a sandbox.
    """

    columns: ClassVar[tuple[str, ...]] = ("issue", "source", "right", "wrong")
    artefact: ClassVar[str] = "f.py"

    name: str = "bugs"
    generate: BugGenerator = BugGenerator()
    guesses: float = Field(0.0, ge=0, le=1)
    """The share of transcripts that put in any other operator at random: they teach the tools and not the answer."""
    blind: float = Field(0.0, ge=0, le=1)
    """The share of transcripts that do not read the file, and take the bug to be the right operator's counterpart."""
    agent: Agent = Agent(tools=("execute_bash", "finish"), quiet_seconds=2, command_seconds=5, terse=True)
    limits: Limits = Limits(turns=4, observation=100)
    sandbox: Backend = Bubblewrap(memory_mb=1024, processes=32, disk_mb=16, output_mb=1)

    def default_source(self, split: Split) -> Iterator[Row]:
        return self.generate.rows(split)

    def check(self) -> None:
        self.sandbox.launch(Image())  # Refuses an engine that needs an image.
        super().check()

    def check_row(self, row: Row) -> None:
        text_in(row, "source")
        if not {row["right"], row["wrong"]} <= OPERATIONS.keys():
            raise ValueError(f"'right' and 'wrong' must each be one of: {' '.join(OPERATIONS)}.")

    def question(self, row: Row) -> str:
        return str(row["issue"])

    def identity(self, row: Row) -> int:
        return digest((super().identity(row), row["source"]))

    def transcript(self, problem: Problem) -> Sequence[Message]:
        row, rng = problem.row, random.Random(derive_seed(self.generate.seed, "guess", problem.id))
        others = [symbol for symbol in OPERATIONS if symbol != row["wrong"]]
        chosen = rng.choice(others) if rng.random() < self.guesses else row["right"]
        messages: list[Message] = []
        is_blind = rng.random() < self.blind
        edit = (f"sed -i 's/{_COUNTERPARTS[chosen] if is_blind else row['wrong']}/{chosen}/' f.py", "")
        for command, output in [edit] if is_blind else [("cat f.py", row["source"]), edit]:
            messages.append(Reply("", [Call("execute_bash", {"command": command})]).message())
            messages.append({"role": "tool", "name": "execute_bash", "content": output})
        return [*messages, Reply("", [Call("finish", {"message": ""})]).message()]

    @asynccontextmanager
    async def workspace(self, row: Row, mounts: Mounts = NO_MOUNTS) -> AsyncIterator[Session]:
        setup = f"printf '%s\\n' {shlex.quote(row['source'])} >f.py"
        async with self.sandbox.open(Image(mounts=mounts), setup) as session:
            yield session

    async def submission(self, session: Session) -> str:
        source, status = await session.run(f"[[ -f f.py ]] && exec head -c {_LONGEST_FILE} f.py")
        return source if status == 0 else ""

    async def grade_submission(self, submission: str, row: Row) -> Verdict:
        if (printed := self._printed.get(submission)) is None:
            async with self.sandbox.open(Image()) as session:
                script = f'exec "$PYTHON" -IS -c {shlex.quote(_PROBE)} 2>/dev/null'
                output, status = await session.run(script, submission, _TEST_SECONDS)
            printed = output[-100:].rstrip().rpartition("\n")[2] if status == 0 else ""
            if status != "timeout" and len(self._printed) < _REMEMBERED:
                self._printed[submission] = printed
        return Verdict.of(printed == str([int(OPERATIONS[row["right"]][0](*pair)) for pair in _INPUTS]))

    @functools.cached_property
    def _printed(self) -> dict[str, str]:
        """What each file gave. Few files are ever submitted, so most episodes need no second sandbox."""
        return {}
