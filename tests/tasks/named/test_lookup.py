import re

from etude.tasks.task import Task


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
