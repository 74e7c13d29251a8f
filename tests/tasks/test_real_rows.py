"""The verifiers on others' data: labelled cases, reference solutions and a model's real outputs."""

import functools
import json

import pytest

from etude.core.records import Problem
from etude.tasks.task import Task
from tests.sandbox.fixtures import sandbox  # noqa: F401

task_named = functools.cache(Task.parse)

# By file and row, counted from 0: why the recorded verdict, Block-R1's, is wrong. All these answers are right.
DISAGREEMENTS = {
    "gsm8k": {608: "The gold and the answer are -3; Block-R1 reads no negative gold."},
    "math": {
        114: "-2, 1, -2 are the roots -2,1 and no others.",
        122: r"36.00 is the gold \$36.",
        189: r"864 is the gold 864 \mbox{ inches}^2 without its unit.",
    },
    "countdown": {},
    "sudoku": {},
}
# These open with "<>answer>", so they hold no answer. Block-R1 pays for the digits that it finds in them.
SUDOKUS_WITHOUT_A_BLOCK = [9, 12, 22, 23, 41, 45, 55, 101]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def verify(case):
    return task_named(case["task"]).verify(Problem("", "", "", case["row"]), case["completion"])


@pytest.mark.parametrize("runs_code", [False, True])
def test_labelled_cases(shared, request, runs_code):
    if runs_code:
        request.getfixturevalue("sandbox")
    cases = read(shared / "vectors/verifier-cases.jsonl")
    cases = [case for case in cases if ("```python" in case["completion"]) == runs_code]
    hurried = {"name": "humaneval", "sandbox": {"seconds": 2}}  # One of its cases never returns.
    tasks = [Task.parse(hurried if case["task"] == "humaneval" else case["task"]) for case in cases]
    assert len(cases) == (17 if runs_code else 73)
    for task, case in zip(tasks, cases, strict=True):
        assert task.grade(case["completion"], case["row"]).correct == case["correct"], case["why"]


@pytest.mark.parametrize(
    ("name", "file", "count"),
    [
        ("gsm8k", "train.jsonl", 7473),
        ("gsm8k", "test.jsonl", 1319),
        ("math", "test.jsonl", 500),
        ("countdown", "test.jsonl", 256),
        ("sudoku", "test.csv", 500),
        ("knights_and_knaves", "train.jsonl", 100),
        ("knights_and_knaves", "test.jsonl", 100),
        ("hellaswag", "validation.jsonl", 200),
        ("mmlu", "test.jsonl", 171),
        ("mmlu_pro", "test.jsonl", 198),
        ("arc_e", "test.jsonl", 100),
        ("arc_c", "test.jsonl", 1150),
    ],
)
def test_every_reference_solution_passes(shared, name, file, count):
    task = Task.parse({"name": name, "train": shared / "data" / name / file})
    problems = task.problems("train")
    assert len(problems) == count
    assert [problem.row for problem in problems if not task.verify(problem, problem.solution).correct] == []


@pytest.mark.parametrize(("name", "column"), [("math", "solution"), ("knights_and_knaves", "solution_text")])
def test_the_authors_own_words_pass(shared, name, column):
    frame = "{}" if name == "math" else "<answer>{}</answer>"
    rows = read(shared / "data" / name / "test.jsonl")
    assert [row[column] for row in rows if not task_named(name).grade(frame.format(row[column]), row).correct] == []


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_real_outputs_differ_from_the_record_only_where_it_is_wrong(shared, name):
    cases = read(shared / f"data/generations/{name}.jsonl")
    differing = {row: case for row, case in enumerate(cases) if verify(case).correct != case["upstream_correct"]}
    assert differing.keys() == DISAGREEMENTS[name].keys()


def test_sudoku_matches_the_benchmarks_puzzles_and_per_cell_figure(shared):
    cases = read(shared / "data/generations/sudoku.jsonl")
    differing = [row for row, case in enumerate(cases) if verify(case).metrics["per_cell"] != case["upstream_score"]]
    assert differing == SUDOKUS_WITHOUT_A_BLOCK
    problems = Task.parse({"name": "sudoku", "test": shared / "data/sudoku/test.csv"}).problems("test")
    assert len(problems) == 256
    assert {case["row"]["Puzzle"] for case in cases} <= {problem.row["Puzzle"] for problem in problems}
