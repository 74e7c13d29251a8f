import itertools
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from etude.report.accuracy import accuracy_by_domain, interval
from etude.report.table import describe
from etude.verifiers import puzzles


def attempt(problem, correct, sample=0, **changes):
    usual = {"domain": "d", "score": float(correct), "metrics": {}, "error": None, "finish": "stop"}
    return {"problem": problem, "sample": sample, "correct": correct, "length": 4, "passes": 2, **usual, **changes}


def attempts_of(outcomes):
    return (attempt(str(row), correct, at) for row, own in enumerate(outcomes) for at, correct in enumerate(own))


@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1, max_size=6))
def test_pass_rates_equal_an_enumeration_of_subsets(outcomes):
    [figures] = accuracy_by_domain(attempts_of(outcomes))
    for k in (2, 4, 5):
        subsets = [subset for own in outcomes for subset in itertools.combinations(own, k)]
        assert figures[f"pass@{k}"] == pytest.approx(fmean(map(any, subsets)))
        assert figures[f"pass^{k}"] == pytest.approx(fmean(map(all, subsets)))
    assert figures["pass@1"] == pytest.approx(fmean(map(fmean, outcomes)))


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_wilsons_and_repeating_an_attempt_does_not_narrow_it(right):
    expected = pytest.approx(tuple(binomtest(right, 20).proportion_ci(method="wilson")))
    for samples in (1, 8):
        assert interval([(samples * (problem < right), samples) for problem in range(20)]) == expected


def test_a_broken_verifier_is_no_result_and_a_long_prompt_is_a_failure():
    [figures] = accuracy_by_domain(
        [
            attempt("a", True, finish="max_tokens"),
            attempt("b", False, error="down"),
            attempt("c", False, finish="prompt_too_long", length=0, passes=0),
        ]
    )
    expected = {"pass@1": 0.5, "score": 0.5, "problems": 3, "verifier_errors": 1, "long_prompts": 1}
    expected |= {"truncated": 1 / 3, "total_tokens": 8, "total_passes": 4}
    assert {key: figures[key] for key in expected} == expected


def test_cells_are_pooled_over_blanks_and_shown_beside_the_strict_rate():
    grid = puzzles.grids()[0]
    verdicts = [
        puzzles.judge_sudoku(f"<answer>{grid}</answer>", "0" + grid[1:]),
        puzzles.judge_sudoku("", "000" + grid[3:]),
    ]
    attempts = [attempt(str(at), own.correct, metrics=own.metrics) for at, own in enumerate(verdicts)]
    attempts.append(attempt("e", True, domain="science\x1b[2J", metrics={"approximate": 1.0}))
    rows = [
        {"step": 3, "max_tokens": 8, "block_size": None, "overlap": None, **row} for row in accuracy_by_domain(attempts)
    ]
    assert (rows[0]["pass@1"], rows[0]["metrics"]["per_cell"]) == (0.5, 0.25)

    settings = {"model": {"name": "m", "dtype": "float32"}, "sampling": {"temperature": 0}, "samples": 1, "seed": 0}
    text = describe(settings | {"blocks": {"name": "fixed"}, "split": "test"}, rows, [])
    titles, first, second = text.splitlines()[3:6]
    assert "per cell" in titles
    assert "per person" not in titles
    assert first.split()[:7] == ["d", "3", "8", "2", "50.0%", "9.5%-90.5%", "25.0%"]
    assert "~100.0%" in second
    assert "\x1b" not in text
