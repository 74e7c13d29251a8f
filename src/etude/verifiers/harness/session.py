"""Loads the candidate, runs the tests against it, and reports what ran to its end.

The reports are `steps COUNT` and `tests COUNT` before any of the candidate's code has run, `loaded` when the tests'
top level is through, `tests COUNT` again if pytest collects them, and `passed-step NUMBER` or `passed-test NUMBER`.
"""

import ast
import builtins
import marshal
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from . import rewriting
from .equality import Equality
from .proof import sign
from .tampering import TESTS_FILE, TOOLS, forbid_introspection, watch_tools

globals()["__builtins__"] = dict(vars(builtins))  # A copy, which the candidate cannot patch.

_PYTEST_NAMES = ("pytest", "setup_module", "setup_function", "setUpModule")


class Session:
    """All that is prepared before the candidate runs, so that a fault in it is never blamed on the candidate."""

    def __init__(self, prelude: str, tests: str, send: Callable[[str], None]) -> None:
        prelude_tree, tree = ast.parse(prelude), ast.parse(tests)
        self.send = send
        self.names = rewriting.names_in(tree)
        self.helpers = rewriting.helpers_in(prelude_tree)
        self.test_names = list(dict.fromkeys(node.name for node in rewriting.test_definitions(tree)))
        self.steps = rewriting.mark_steps(tree)
        self.run_pytest = None
        if rewriting.needs_pytest(tree):
            from .collecting import run_pytest

            self.run_pytest = run_pytest
        self.code = compile(rewriting.guard_comparisons(tree), TESTS_FILE, "exec")

        imported = rewriting.imports_in(tree) - {"solution"}
        self.tools = {name: __import__(name) for name in TOOLS & (self.names | imported)}
        for node in tree.body:  # A package that the tests need and the machine lacks is a broken verifier.
            for name in rewriting.imports_in(node) & imported if isinstance(node, ast.Import | ast.ImportFrom) else ():
                __import__(name)

        self.equality = Equality(imported)
        self.builtins = vars(builtins) | {
            rewriting.PLAIN: self.equality.plain,
            rewriting.OPERAND: self.equality.operand,
            rewriting.TOLERANCE: self.equality.tolerance,
        }
        self.prelude: dict[str, Any] = {"__builtins__": self.builtins, "__name__": "solution"}
        exec(compile(rewriting.guard_comparisons(prelude_tree), TESTS_FILE, "exec"), self.prelude)
        self.is_untouched = watch_tools(self.builtins, self.prelude)

    def report(self, message: str) -> None:
        if self.is_untouched():
            self.send(message)

    def run(self, candidate: str) -> None:
        # Under this name, the candidate's `if __name__ == "__main__"` block stays out of the way.
        solution = sys.modules["solution"] = ModuleType("solution")
        vars(solution).update(_public(self.prelude), __builtins__=builtins)
        exec(compile(candidate, "solution.py", "exec"), vars(solution))

        visible = self._visible(_public(vars(solution)))
        vars(solution)["__all__"] = list(visible.keys() & vars(solution).keys())
        self.equality.asked_for += [
            value for name, value in visible.items() if name in self.names and name[0].isupper()
        ]
        # With no test functions to call, the tests are a script, and a `__main__` block is part of them.
        tests = ModuleType("test_solution" if self.test_names else "__main__")
        # Not among the prelude's builtins, which the candidate can reach through any helper.
        step = {rewriting.STEP: lambda number: _Step(number, self.report)}
        vars(tests).update(visible, __builtins__=self.builtins | step)
        exec(self.code, vars(tests))
        self.report("loaded")

        if self.run_pytest:
            self.run_pytest(tests, set(self.test_names), self.report)
            return
        for number, name in enumerate(self.test_names):
            with _Step(number, self.report, "test"):
                vars(tests)[name]()

    def _visible(self, defined: dict[str, Any]) -> dict[str, Any]:
        """The names that the tests start with: the candidate's, except those that would change what a test means."""
        visible = {name: value for name, value in defined.items() if not name.startswith(_PYTEST_NAMES)}
        # A function may be called `sum` if it is all that the tests want from the candidate.
        if (visible.keys() - self.builtins.keys() - self.tools.keys()) & self.names:
            visible = {name: value for name, value in visible.items() if name not in self.builtins}
        return visible | {name: self.prelude[name] for name in self.helpers} | self.tools


class _Step:
    """Reports a block that ran to its end. One that fails is passed over, so that later ones earn their share."""

    def __init__(self, number: int, report: Callable[[str], None], kind: str = "step") -> None:
        self._message, self._report = f"passed-{kind} {number}", report

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> bool:
        if error is None:
            self._report(self._message)
        return True


def _public(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in namespace.items() if name.isidentifier() and not name.startswith("__")}


def main() -> NoReturn:
    key, prelude, candidate, tests = marshal.load(sys.stdin.buffer)
    os.ftruncate(0, 0)  # Standard input is a file, which the candidate could read again.
    channel, process, write, current_process = os.dup(1), os.getpid(), os.write, os.getpid
    os.dup2(2, 1)

    def send(message: str) -> None:
        if current_process() == process:  # Forks could each try a different answer.
            write(channel, sign(message, key))

    if "random" in prelude + candidate + tests:
        __import__("random").seed(0)
    session = Session(prelude, tests, send)
    for name in [name for name in sys.modules if name.partition(".")[0] == __package__]:
        del sys.modules[name]
    sys.modules["__main__"] = ModuleType("__main__")
    forbid_introspection()
    send(f"steps {session.steps}")
    send(f"tests {len(session.test_names)}")
    try:
        session.run(candidate)
    finally:
        os._exit(0)  # Without waiting for the candidate's threads.
