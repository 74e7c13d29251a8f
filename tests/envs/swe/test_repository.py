import asyncio
import json

import pytest

from etude.envs.swe.patches import read_patch
from etude.envs.swe.repository import Repository, matches, read_summary
from etude.sandbox.backends import Image
from tests.sandbox.fixtures import bubblewrap  # noqa: F401
from tests.sandbox.images import BROKEN, FIX

LOG = """PASSED printed/by_a_test.py::test_early
=== short test summary info ===
\x1b[32mPASSED\x1b[0m r2e_tests/test_1.py::Case::\x1b[1mtest_a\x1b[0m\r
PASSED r2e_tests/test_1.py::test_b[x - y]
SKIPPED [1] r2e_tests/test_1.py:7: ERROR expected
FAILED r2e_tests/test_2.py::test_c - ValueError: PASSED
"""
EXPECTED = {"\x1b[1mCase.test_a\x1b[0m": "PASSED", "test_b[x - y]": "PASSED", "test_c": "FAILED"}


def test_a_log_matches_only_the_same_names_with_the_same_statuses():
    assert matches(LOG, EXPECTED)
    assert not matches(LOG, EXPECTED | {"test_c": "PASSED"})
    assert not matches(LOG, EXPECTED | {"test_d": "PASSED"})
    assert not matches(LOG + "PASSED a.py::test_d", EXPECTED)
    assert not matches("", {})


def test_a_file_that_cannot_be_imported_stands_for_no_test():
    assert not matches("short test summary info\nERROR r2e_tests/test_1.py", {"test_add": "PASSED"})


def test_a_skip_stands_for_no_pass_and_one_that_has_no_name_is_ignored():
    assert not matches(LOG + "SKIPPED a.py::test_d - PASSED", EXPECTED | {"test_d": "PASSED"})
    assert matches("short test summary info\nPASSED a.py::test_x", {"test_x": "PASSED", "": "ERROR"})


QUIRKS = """import unittest, calc
class Calc(unittest.TestCase):
    def test_add(self): self.assertEqual(calc.add(2, 3), 5)
"""
UNITTEST = """$PYTHON -c 'import unittest; unittest.main(None, argv=["-", "discover", "r2e_tests"])'"""
PYTEST = "$PYTHON -m pytest -rA r2e_tests"


# The expected results are those of R2E-Gym's parser, on the output of pytest or of its own unittest runner.
@pytest.mark.parametrize(
    ("runner", "more", "expected"),
    [
        (UNITTEST, "    def test_sub(self):\n        with self.subTest(): self.fail()", {}),
        (UNITTEST, "    def test_sub(self):\n        with self.subTest(): pass", {"Calc.test_sub": "PASSED"}),
        (UNITTEST, "    @unittest.expectedFailure\n    def test_lucky(self): pass", {}),
        (UNITTEST, "    @unittest.skip('no')\n    def test_ERROR(self): pass", {"Calc.test_ERROR": "ERROR"}),
        (UNITTEST, "    @unittest.skip('no')\n    def test_skip(self): pass", {}),
        (
            PYTEST,
            "import pytest\n@pytest.fixture\ndef f(): raise OSError('FAILED')\ndef test_f(f): pass\n"
            "@pytest.mark.xfail\ndef test_ERROR(): 1 / 0\n@pytest.mark.skip(reason='ERROR')\ndef test_s(): pass",
            {"test_f": "FAILED", "test_ERROR": "ERROR", "": "ERROR"},
        ),
    ],
)
def test_only_the_fix_passes_where_r2e_gym_misreads_a_suite(bubblewrap, tmp_path, runner, more, expected):  # noqa: F811
    for name, text in {"testbed/calc.py": BROKEN, "r2e_tests/test_1.py": QUIRKS + more, "run_tests.sh": runner}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    repository = Repository(bubblewrap, Image(tmp_path), read_patch(FIX), 60)
    trials = [asyncio.run(trial) for trial in (repository.test_true_fix(), repository.test(""))]
    assert [trial.fault for trial in trials] == [None, None]
    assert [trial.passes({"Calc.test_add": "PASSED"} | expected) for trial in trials] == [True, False]


def test_node_ids_tell_namesakes_apart():
    log = "short test summary info\nPASSED a.py::test_x\nFAILED b.py::test_x"
    assert matches(log, {"a.py::test_x": "PASSED", "b.py::test_x": "FAILED"})
    assert not matches(log, {"a.py::test_x": "FAILED", "b.py::test_x": "FAILED"})


@pytest.fixture
def cases(shared):
    folder = shared / "data" / "r2e-gym"
    cases = {case["name"]: case for case in json.loads((folder / "reward-cases.json").read_text())}
    for case in cases.values():
        case["log"] = (folder / case["log"]).read_text().replace(*case["replace"] or ("", ""))
        if isinstance(case["expected"], str):
            case["expected"] = json.loads(json.loads((folder / case["expected"]).read_text())["expected_output_json"])
    return cases


def test_r2e_gyms_rewards_differ_only_at_its_two_faults(cases):
    rewards = {name: matches(case["log"], case["expected"]) for name, case in cases.items()}
    assert len(rewards) == 10
    assert {name for name in cases if rewards[name] != cases[name]["reward"]} == {"quirks", "collection_error_one_test"}


def test_a_failure_that_r2e_gym_reads_as_a_pass_is_a_failure(cases):
    log, expected = cases["quirks"]["log"], cases["quirks"]["expected"]
    assert list(read_summary(log))[-1].status == "FAILED"
    assert matches(log, expected | {"test_message_names_a_status - ValueError: PASSED": "FAILED"})
