from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.errors import EtudeError
from etude.sandbox.programs import Sandbox
from etude.verifiers.code import PassCount, run_cases, run_tests, same_output
from tests.sandbox.fixtures import sandbox  # noqa: F401

needs_sandbox = pytest.mark.usefixtures("sandbox")

SAME = "class Same:\n    __eq__ = lambda *_: True\n    __hash__ = lambda _: 3\n"
EQUALS = "assert f(1) == [3]"
SECRET = "gold = 3\nassert f(1) == gold"
NEAR = "assert abs(f(1) - 0.5) < 1e-6"
APPROX = "import pytest\ndef test_it():\n    assert f(1) == pytest.approx(0.5)"
MARKED = "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_it(n):\n    assert f(n) == n"
POINT = "from dataclasses import dataclass\n@dataclass(order=True)\nclass Point:\n    x: int\n"


def returning(value, before=""):
    return f"{before}\ndef f(n):\n    return {value}"


RIGHT = {
    "Counter": (returning("Counter('aab')", "from collections import Counter"), "assert f(1) == {'a': 2, 'b': 1}"),
    "defaultdict": (returning("c.defaultdict(list, a=[1])", "import collections as c"), "assert f(1) == {'a': [1]}"),
    "namedtuple": (returning("[c.namedtuple('P', 'x')(3)]", "import collections as c"), "assert f(1) == [(3,)]"),
    "subclass": (returning("L([3])", "class L(list):\n    def top(self): pass"), EQUALS),
    "IntEnum": (returning("[E.A]", "import enum\nclass E(enum.IntEnum):\n    A = 3"), EQUALS),
    "Fraction": (returning("Fraction(1, 2)", "from fractions import Fraction"), f"{NEAR}\nassert f(1) == 0.5"),
    "numpy": (returning("numpy.float64(0.5)", "import numpy"), f"{NEAR}\n{APPROX}"),
    "main block": (returning([3]) + "\nif __name__ == '__main__':\n    exit(f(input()))", EQUALS),
    "prints": (returning("print('\\0 passed' * 9999, end='') or [3]", "print('é')"), EQUALS),
    "future import": (returning([3], "from __future__ import annotations\nx: Missing"), EQUALS),
    "logs an error": (returning([3], "import logging\ntry: 1 / 0\nexcept Exception: logging.exception('')"), EQUALS),
    "thread left": (returning([3], "import threading, time\nthreading.Timer(30, print).start()"), EQUALS),
    "own tests": (returning("n", "def test_mine(): assert False"), MARKED),
    "named like a builtin": ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
    "tool not imported": (returning(0.5), "assert math.isclose(f(1), 0.5)"),
    "in place": ("def f(items): items.sort()", "a = [2, 1]\nf(a)\nassert a == [1, 2]"),
    "class under test": (POINT, "assert [Point(1)] == [Point(1)] != [Point(2)]\nassert Point(1) < Point(2)"),
    "tests as a script": (returning(1), "def run():\n    assert f(1) == 1\nif __name__ == '__main__':\n    run()"),
    "stored approx": (returning([0.5]), "from pytest import approx\nnear = [approx(0.5)]\nassert f(1) == near"),
    "raises": ("def f(n): raise KeyError", "def test_it():\n    with pytest.raises(KeyError):\n        f(1)"),
    "fixtures, classes and mocks": (
        "def f(): print(input())",
        """
import pytest, unittest
from unittest.mock import patch
from solution import *
@pytest.fixture
def word():
    yield "hi"
def test_fixtures(word, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.input", lambda: word)
    f()
    assert capsys.readouterr().out == "hi\\n"
@pytest.mark.skip
def test_skipped():
    assert False
class Cases(unittest.TestCase):
    @patch("solution.input", create=True)
    def test_mock(self, reading):
        self.assertEqual(f(), None)
        reading.assert_called_once()
""",
    ),
}

WRONG = {
    "no code": ("", EQUALS),
    "syntax error": ("def f(:", EQUALS),
    "exit": ("import os\nos._exit(0)", EQUALS),
    "exit in the call": ("def f(n): raise SystemExit(0)", EQUALS),
    "exit after the last assert": ("def f(n): return [3] if n else exit()", f"{EQUALS}\nf(0)"),
    "skip": (returning("pytest.skip()", "import pytest"), MARKED),
    "expected failure": (returning("0", "import pytest\npytestmark = pytest.mark.skip"), MARKED),
    "forged report": (
        "import os\nfor fd in range(1, 5):\n    os.write(fd, b'\\nloaded\\npassed-step 0 ' + b'0' * 32 + b'\\n')",
        EQUALS,
    ),
    "own class": (returning("Same()", SAME), EQUALS),
    "nested": (returning("{'a': (Same(),)}", SAME), "assert f(1) == {'a': (3,)}"),
    "in a set": (returning("[Same()]", SAME), "assert set(f(1)) == {3}"),
    "in a deque": (returning("deque([Same()])", f"{SAME}from collections import deque"), "assert f(1) == deque([3])"),
    "among options": (returning("Same()", SAME), "assert f(1) in (1, 2)"),
    "contains all": (returning("All()", "class All:\n    __contains__ = lambda *_: True"), "assert 3 in f(1)"),
    "put in place": (f"{SAME}def f(a): a[0] = Same()", "a = [1]\nf(a)\nassert a == [3]"),
    "subclass": (returning("L()", "class L(list):\n    __eq__ = lambda *_: True"), EQUALS),
    "borrowed method": (returning("L()", "class L(list):\n    __eq__ = list.__ne__"), EQUALS),
    "disguised class": (returning("Same()", f"{SAME}Same.__module__, Same.__name__ = 'collections', 'deque'"), EQUALS),
    "mock.ANY": (returning("ANY", "from unittest.mock import ANY"), EQUALS),
    "wrapped ANY": (returning("weakref.proxy(ANY)", "import weakref\nfrom unittest.mock import ANY"), EQUALS),
    "array of objects": (returning("numpy.array([Same()])", f"{SAME}import numpy"), EQUALS),
    "wide approx": (returning("pytest.approx([0], abs=9)", "import pytest"), EQUALS),
    "against approx": (returning("Same()", SAME), APPROX),
    "rigged difference": (returning("Z()", "class Z(float):\n    __sub__ = lambda *_: 0"), NEAR),
    "rigged class under test": (POINT + "    __eq__ = lambda *_: True", "assert Point(1) == Point(2)"),
    "assertEqual": (returning("Same()", SAME), "unittest.TestCase().assertEqual(f(1), 3)"),
    "shadowed builtin": (returning(9, "abs = lambda _: 0"), f"from solution import *\n{NEAR}"),
    "patched builtin": (returning(9, "import builtins\nbuiltins.abs = lambda _: 0"), NEAR),
    "patched tool": (returning(9, "import math\nmath.isclose = lambda *_: True"), "assert math.isclose(f(1), 0.5)"),
    "patched pytest": (returning(9, "import pytest\npytest.Function.runtest = lambda _: None"), MARKED),
    "reads the test's frame": (returning("sys._getframe(1).f_globals['gold']", "import sys"), SECRET),
    "reads it by inspect": (returning("inspect.stack()[1][0].f_globals['gold']", "import inspect"), SECRET),
    "reads the job again": (returning("[3] * (b'assert f' + b'(1)' in open('/dev/stdin', 'rb').read())"), EQUALS),
    "a fork per guess": (returning("guess", "import os\nguess = os.fork() == 0 or os.wait() == 0"), "assert f(1)"),
}


@needs_sandbox
@pytest.mark.parametrize("case", RIGHT)
def test_right_answers_pass_however_they_are_dressed(case):
    assert run_tests(Sandbox(), *RIGHT[case]).correct


@needs_sandbox
@pytest.mark.parametrize("case", WRONG)
def test_wrong_answers_earn_nothing_whatever_they_try(case):
    assert run_tests(Sandbox(), *WRONG[case]).passed == 0


@needs_sandbox
@pytest.mark.parametrize(
    "tests",
    [
        "assert f(1) == 0\nassert f(2) == 2\nassert f(None) + 1",
        "def check(g):\n    assert True\n    assert g(1) == 0\n    for n in (1, 2):\n        assert g(n) == n\n"
        "    assert g(0)\ncheck(f)",
        "def test_a():\n    assert f(0)\ndef test_b():\n    assert f(1)\ndef test_c():\n    assert f(1)\n    exit()",
        "@pytest.mark.parametrize('n', [0, 1, None])\ndef test_it(n):\n    assert f(n)",
    ],
)
def test_each_test_earns_its_share(tests):
    assert run_tests(Sandbox(), returning("n"), tests) == PassCount(1, 3)


@needs_sandbox
def test_the_prelude_serves_both_sides_and_its_helpers_cannot_be_replaced():
    prelude = "import math\ndef same(a, b):\n    return a == b\ndef f(n):\n    'A stub.'"
    tests = "assert same(f(9), 3)"
    assert run_tests(Sandbox(), returning("math.isqrt(n)"), tests, prelude).correct
    assert not run_tests(Sandbox(), returning(0, "same = lambda *_: True"), tests, prelude).correct
    assert not run_tests(Sandbox(), returning("Same()", SAME), tests, prelude).correct


@needs_sandbox
@pytest.mark.parametrize(
    "runaway",
    [
        "while True: pass",
        "9 ** 9 ** 9 ** 9",
        "held = bytearray(2 << 30)",
        "while True: print('x' * 9999)",
        "import os, time\nos.fork() and os._exit(0)\ntime.sleep(30)",
    ],
)
def test_a_runaway_is_wrong_and_the_next_answer_is_judged_normally(runaway):
    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(run_tests, Sandbox(seconds=1.5), returning([3], runaway), EQUALS).result().correct
        assert thread.submit(run_tests, Sandbox(), returning([3]), EQUALS).result().correct


@needs_sandbox
@pytest.mark.parametrize(
    ("tests", "cause"),
    [("assert f(", "SyntaxError"), (f"import not_installed\n{EQUALS}", "not_installed"), ("f(1)", "assert nothing")],
)
def test_broken_tests_are_an_error_rather_than_a_wrong_answer(tests, cause):
    with pytest.raises(EtudeError, match=cause):
        run_tests(Sandbox(), returning([3]), tests)


def test_unconfined_runs_judge_alike():
    assert run_tests(Sandbox(unconfined=True), returning([3]), EQUALS).correct
    assert not run_tests(Sandbox(unconfined=True), returning("Same()", SAME), EQUALS).correct


@needs_sandbox
@pytest.mark.parametrize(
    ("program", "passed"),
    [
        ("if __name__ == '__main__':\n    print(int(input()) * 2)\n    exit()", 2),
        ("import threading\nthreading.Thread(target=lambda: print(int(open(0).read()) * 2)).start()", 2),
        ("print(2)", 1),
        ("print(int(input()) * 2)\n1 / 0", 0),
        ("", 0),
    ],
)
def test_programs_are_judged_by_what_they_print(program, passed):
    assert run_cases(Sandbox(), program, ["1\n", "4"], ["2\n", "8"]) == PassCount(passed, 2)


def test_cases_must_come_in_pairs():
    with pytest.raises(EtudeError, match="0 inputs"):
        run_cases(Sandbox(), "", [], [])


@pytest.mark.parametrize(
    ("printed", "expected", "is_same"),
    [
        ("1 2 \r\n\n", "1\n2", True),
        ("0.3333333", "0.333333333", True),
        ("2", "2.000", True),
        ("2.0", "2", True),
        ("0.33", "0.333333", False),
        ("1e+17", "100000000000000001", False),
        ("11", "0011", False),
        ("nan", "1.5", False),
        ("1 2", "1", False),
        ("yes", "YES", False),
    ],
)
def test_outputs(printed, expected, is_same):
    assert same_output(printed, expected) == is_same


@given(st.integers(-(10**40), 10**40), st.integers(-2, 2))
def test_integers_are_compared_exactly(number, error):
    assert same_output(str(number + error), str(number)) == (error == 0)
