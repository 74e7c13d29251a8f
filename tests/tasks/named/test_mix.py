from collections import Counter

import pytest

from etude.core.errors import EtudeError
from etude.tasks.problems import fingerprint
from etude.tasks.task import Task


def part(word, count, **settings):
    rows = [{"prompt": f"{word} {number}", "answer": "1"} for number in range(count)]
    return {"name": "custom", "train": rows, "test": [{"prompt": word, "answer": "1"}], **settings}


def mix(**settings):
    tasks = {"big": part("big", 12, verifier="number"), "small": part("small", 3, verifier="exact")}
    return Task.parse({"name": "mix", "tasks": tasks, **settings}, "task.")


@pytest.mark.parametrize(
    ("settings", "counts", "distinct"),
    [
        ({}, {"big": 12, "small": 3}, 15),
        ({"equal_size": True}, {"big": 3, "small": 3}, 6),
        ({"weights": {"big": 0.6, "small": 0.4}}, {"big": 12, "small": 8}, 15),
        ({"weights": {"big": 10, "small": 1}}, {"big": 30, "small": 3}, 15),
    ],
)
def test_shares_are_realised_in_training_only(settings, counts, distinct):
    problems = mix(**settings).problems("train")
    assert Counter(problem.domain for problem in problems) == counts
    assert len({problem.id for problem in problems}) == len(problems)
    assert len({problem.prompt for problem in problems}) == distinct
    assert [problem.domain for problem in mix(**settings).problems("test")] == ["big", "small"]


def test_each_part_judges_its_own_problems_even_in_a_nested_mix():
    task = Task.parse({"name": "mix", "tasks": {"inner": mix(), "other": part("other", 1, verifier="exact")}})
    verdicts = {problem.domain: task.judge(problem, r"\boxed{1.0}") for problem in task.problems("train")}
    assert {domain: (verdict.correct, verdict.error) for domain, verdict in verdicts.items()} == {
        "inner/big": (True, None),
        "inner/small": (False, None),
        "other": (False, None),
    }


def test_a_list_names_domains_after_their_tasks_and_survives_being_stored():
    task = Task.parse({"name": "mix", "tasks": ["mbpp", {"name": "custom", "train": "a/b"}]})
    assert list(task.tasks) == ["mbpp", "custom"]
    assert Task.parse(task.to_table()).to_table() == task.to_table()


def test_a_fingerprint_sees_every_part():
    def of(system):
        task = Task.parse({"name": "mix", "tasks": {"a": part("a", 1), "b": part("b", 1, system=system)}})
        return fingerprint(task.problems("train"))

    assert of("One.") == of("One.") != of("Two.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"bug": 1}}, "Did you mean 'big'"),
        ({"weights": {"big": 1}}, "domains that have training rows: big, small"),
        ({"weights": {"big": 1, "small": 1e9}}, "train_limit"),
        ({"weights": {"big": 1, "small": 1}, "equal_size": True}, "Keep one"),
        ({"tasks": ["mbpp", "mbpp"]}, "names mbpp twice"),
        ({"tasks": [{"name": "custom", "trian": "a"}]}, "Unknown setting 'task.tasks.custom.trian'"),
        ({"tasks": {"a": {"name": "custom", "train": "absent.csv"}}}, r"task\.tasks\.a\.train: absent\.csv"),
    ],
)
def test_faults_are_named(settings, message):
    with pytest.raises(EtudeError, match=message):
        mix(**settings).problems("train")
