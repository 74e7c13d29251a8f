import re

import pytest

from etude.core.records import Completion
from etude.tasks.task import Task


@pytest.mark.parametrize("largest", [6, 9, 1000])
def test_held_out_problems_share_no_sum_with_training(largest):
    task = Task.parse({"name": "arithmetic", "largest": largest, "train_size": 600})
    train, test = (
        {frozenset(problem.row["expression"].split()) for problem in task.problems(split)}
        for split in ("train", "test")
    )
    assert train
    assert test
    assert not train & test


def test_every_worked_solution_is_true_and_passes():
    task = Task.parse("arithmetic")
    for problem in task.problems("test"):
        a, sign, b, _, result = problem.solution.split()
        assert int(result) == (int(a) + int(b) if sign == "+" else int(a) - int(b))
        assert sorted(re.findall(r"\d+", problem.prompt)) == sorted([a, b])
        assert task.verify(problem, problem.solution).correct


@pytest.mark.parametrize(
    ("completion", "correct"),
    [
        ("Ada has 10 - 3 = 7 plums.", True),
        ("10-3=7", True),
        ("7.", True),
        ("7, or perhaps 8", False),
        ("3 - 10 = -7", False),
        ("1.7", False),
        ("17", False),
        ("", False),
        (Completion("Ada has 10 - 3 = 7", ended=False), False),
        (Completion(r"\boxed{7} is more than 3", ended=False), True),
        ("<think>7</think> I cannot say.", False),
    ],
)
def test_the_last_number_is_the_answer(completion, correct):
    assert Task.parse("arithmetic").grade(completion, {"answer": "7"}).correct is correct


def stories(task, split):
    return [frozenset(re.findall(r"\d+", problem.prompt)) for problem in task.problems(split)]


def test_held_out_stories_are_distinct_and_never_trained_on():
    assert len(set(stories(Task.parse("lookup"), "test"))) == 256
    crowded = Task.parse({"name": "lookup", "people": 2, "train_size": 2000})
    assert not set(stories(crowded, "train")) & set(stories(crowded, "test"))


def test_only_the_fact_that_is_asked_for_is_right():
    task = Task.parse("lookup")
    for problem in task.problems("test"):
        thing, name = re.search(r"How many (\w+) does (\w+) have", problem.prompt).groups()
        facts = re.findall(r"\w+ has \d+ \w+\.", problem.prompt)
        assert len(facts) == task.people
        assert [fact for fact in facts if task.verify(problem, fact).correct] == [problem.solution]
        assert re.fullmatch(rf"{name} has \d+ {thing}\.", problem.solution)
