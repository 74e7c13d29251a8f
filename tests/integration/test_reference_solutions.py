"""The code data sets' own solutions, each run in the sandbox."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from etude.tasks.task import Task
from tests.sandbox.fixtures import sandbox  # noqa: F401


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize(("name", "count"), [("mbpp", 974), ("humaneval", 164), ("kodcode", 188)])
def test_every_reference_solution_passes(shared, name, count):
    files = sorted((shared / "data" / name).glob("*.jsonl"))
    task = Task.parse(
        {"name": name, "test": [json.loads(line) for file in files for line in file.read_bytes().splitlines()]}
    )
    problems = task.problems("test")
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda problem: task.judge(problem, problem.solution), problems))
    assert [problem.row for problem, verdict in zip(problems, verdicts, strict=True) if not verdict.correct] == []
    assert len(verdicts) == count
