import json

import pytest

from etude.envs.swe.repository import matches, read_summary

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
