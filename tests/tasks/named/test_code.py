"""mbpp, humaneval and kodcode."""

import json
import sys

import pytest

from etude.core.errors import EtudeError
from etude.tasks.task import Task
from tests.sandbox.fixtures import sandbox  # noqa: F401

needs_sandbox = pytest.mark.usefixtures("sandbox")

ROWS = {
    "mbpp": {
        "text": "Write a function to halve a number.",
        "code": "def halve(n):\r\n\treturn n / 2",
        "test_setup_code": "eight = 8",
        "test_list": ["assert halve(eight) == 4", "assert halve(0) == 0"],
    },
    "humaneval": {
        "prompt": 'import math\n\n\ndef halve(n):\n    """Half of n."""\n',
        "canonical_solution": "    return n / 2\n",
        "test": "def check(candidate):\n    assert candidate(8) == 4\n    assert candidate(0) == 0\n",
        "entry_point": "halve",
    },
    "kodcode": {
        "question": "Halve a number.",
        "solution": "def halve(n):\n    return n / 2",
        "test": "from solution import halve\ndef test_a():\n    assert halve(8) == 4\n"
        "def test_b():\n    assert halve(0) == 0\n    assert halve(0) < 1",
        "test_info": [{"function_name": "halve", "parameter_list": "(n)"}],
    },
}


def load(name, **settings):
    task = Task.parse({"name": name, "test": [ROWS[name]], **settings})
    return task, task.problems("test")[0]


@needs_sandbox
@pytest.mark.parametrize("name", ROWS)
def test_success_partial_credit_and_format_are_paid_apart(name):
    task, problem = load(name, partial_credit=0.5, format_reward=0.125)
    task.check()
    answers = [problem.solution, "```py\ndef halve(n): return n\n```", "```python\nexit()\n```", "I cannot."]
    verdicts = [task.judge(problem, answer) for answer in answers]
    assert [(verdict.correct, verdict.score) for verdict in verdicts] == [
        (True, 1.625),
        (False, 0.375),
        (False, 0.125),
        (False, 0.0),
    ]


@pytest.mark.parametrize("name", ROWS)
def test_prompts_name_the_function_and_only_mbpp_shows_tests(name):
    _, problem = load(name)
    assert "halve(" in problem.prompt
    assert ("assert" in problem.prompt) == (name == "mbpp")


@needs_sandbox
def test_mbpp_holds_back_asserts_in_training_and_not_in_evaluation():
    task, held_out = load("mbpp", train=[ROWS["mbpp"]], system="Be brief.")
    (trained,) = task.problems("train")
    assert [problem.prompt[-1]["content"].count("assert") for problem in (trained, held_out)] == [1, 2]
    assert trained.prompt[0] == held_out.prompt[0]
    assert task.judge(trained, trained.solution).correct
    assert task.judge(trained, "```python\ndef halve(n): return {8: 4}[n]\n```").metrics["tests_passed"] == 0.5


@needs_sandbox
@pytest.mark.parametrize("name", ROWS)
def test_an_answer_that_kills_its_sandbox_scores_0(name):
    task, problem = load(name, sandbox={"unconfined": True})
    verdict = task.judge(problem, "```python\nimport os\ndef halve(n): os.kill(os.getppid(), 9); os._exit(0)\n```")
    assert (verdict.score, verdict.error) == (0, None)


def test_an_answer_that_kills_only_its_first_sandbox_is_judged_in_the_second(tmp_path):
    task, problem = load("mbpp", sandbox={"unconfined": True})
    once = (
        f"os.path.exists('{tmp_path}/tried') or (os.mkdir('{tmp_path}/tried'), os.kill(os.getppid(), 9), os._exit(0))"
    )
    verdict = task.judge(problem, f"```python\nimport os\ndef halve(n):\n    {once}\n```")
    assert (verdict.score, verdict.error, (tmp_path / "tried").exists()) == (0, None, True)


@needs_sandbox
@pytest.mark.parametrize(
    "code",
    [
        "    return math.ldexp(n, -1)",
        "half = n / 2\nreturn half",
        "\treturn n / 2",
        "    return by(n, 2)\n\ndef by(a, b):\n    return a / b",
        "def halve(n):\n    return math.ldexp(n, -1)\n\nprint(halve(2))",
        "    def halve(n):\n        return n / 2",
        "halve = lambda n: n / 2",
    ],
)
def test_humaneval_takes_a_body_or_a_whole_function(code):
    task, problem = load("humaneval")
    assert task.verify(problem, f"```python\n{code}\n```").correct


def test_without_a_sandbox_a_code_task_stops_and_its_verdicts_are_broken(tmp_path, monkeypatch):
    task, problem = load("mbpp")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(EtudeError, match="apt install bubblewrap"):
        task.check()
    assert "not installed" in task.judge(problem, problem.solution).error

    task, problem = load("mbpp", sandbox={"unconfined": True})
    task.check()
    assert task.judge(problem, problem.solution).correct


def test_kodcode_holds_out_the_last_500_rows_that_have_enough_asserts(tmp_path):
    rows = [ROWS["kodcode"] | {"question": str(number)} for number in range(504)]
    rows[1]["test"] = rows[503]["test"] = "def test_it():\n    assert halve(2) == 1"
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = Task.parse({"name": "kodcode", "train": file, "test": file})
    assert [problem.row["question"] for problem in task.problems("train")] == ["0", "2"]
    assert [int(problem.row["question"]) for problem in task.problems("test")] == list(range(3, 503))
    assert len(Task.parse({"name": "kodcode", "train": file}).problems("train")) == 504


def test_a_row_whose_tests_are_not_a_list_is_refused():
    with pytest.raises(EtudeError, match="'test_list' must be a list"):
        load("mbpp", test=[ROWS["mbpp"] | {"test_list": "assert halve(2) == 1"}])


@needs_sandbox
def test_the_labelled_code_cases(shared):
    cases = [json.loads(line) for line in (shared / "vectors/verifier-cases.jsonl").read_text().splitlines()]
    cases = [case for case in cases if case["task"] in ROWS]
    assert cases
    for case in cases:
        task = Task.parse({"name": case["task"], "sandbox": {"seconds": 3}})
        assert task.grade(case["completion"], case["row"]).correct == case["correct"], case["why"]
