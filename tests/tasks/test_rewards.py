import asyncio

import pytest

from etude.core.environment import EpisodeResult
from etude.core.errors import EtudeError
from etude.core.records import Problem, Success, Verdict
from etude.evaluation.score import labelled_verdicts
from etude.tasks.dataset import DatasetTask
from etude.tasks.named.custom import Custom
from etude.tasks.task import Task

STATED, INFERRED, UNKNOWN = Success
ROW = {"prompt": "2 + 2?", "question": "2 + 2?", "answer": "#### 4"}


def giving(value):
    return lambda completion, row: value


def verdict_of(verifier, completion="4", name="custom", **settings):
    task = Task.parse({"name": name, "train": [ROW], "test": False, "verifier": verifier, **settings})
    task.check()
    problem = task.problems("train")[0]
    result = EpisodeResult(completion, (), task.judge_reply(problem, completion))
    [verdict] = asyncio.run(task.judge_group(problem, [result]))
    assert task.verify(problem, completion) == verdict
    return verdict


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        ([True], {}, (1, True, STATED)),
        ([True], {"correct_at": 2}, (1, True, STATED)),
        ([1.0], {}, (1, True, INFERRED)),
        ([0.9], {}, (0.9, False, INFERRED)),
        ([3.0], {}, (3, False, UNKNOWN)),
        ([-1.0], {}, (-1, False, UNKNOWN)),
        ([0.5], {"correct_at": 0.5}, (0.5, True, STATED)),
        ([1.0, 0.0], {"reward_weights": [1, 2]}, (1, False, UNKNOWN)),
        ([1.0, 0.0], {"reward_weights": [1, 2], "correct_at": 3}, (1, False, STATED)),
        ([1.0, 1.0], {"reward_weights": [0.1, 0.7], "correct_at": 0.8}, (0.8, True, STATED)),
        ([1.0, 1.0, 1.0], {"reward_weights": [0.1, 0.2, 0.7]}, (1, True, INFERRED)),
        ([2.0, 0.0], {"reward_weights": [0.5, 0.5]}, (1, False, UNKNOWN)),
        ([True, 0.0], {}, (1, False, UNKNOWN)),
        ([True, False], {"reward_weights": [1, 2]}, (1, False, STATED)),
        ([True, False], {"reward_weights": [1, -2]}, (1, True, STATED)),
        ([0.5, Verdict(True, 2.0)], {}, (2.5, True, STATED)),
        ([None, 1.0, float("nan")], {}, (1, True, INFERRED)),
    ],
)
def test_the_sum_and_what_success_rests_on(values, settings, expected):
    verdict = verdict_of([giving(value) for value in values], **settings)
    assert (verdict.score, verdict.correct, verdict.success) == (pytest.approx(expected[0]), *expected[1:])


def test_one_function_that_breaks_breaks_the_verdict():
    assert "KeyError" in verdict_of([giving(1.0), lambda completion, row: row["absent"]]).error


def test_each_reward_is_recorded_unweighted_under_a_name_of_its_own():
    def brevity(completion, row):
        return 0.25

    verdict = verdict_of([brevity, giving(1), giving(None), giving(2)], reward_weights=[4, 1, 1, 1])
    assert verdict.rewards == {"brevity": 0.25, "lambda": 1, "lambda_3": 2}


@pytest.mark.parametrize(("name", "own"), [("gsm8k", "gsm8k"), ("custom", "number")])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_built_in_verifier_is_a_term_and_decides_success(name, own, is_right):
    completion = rf"\boxed{{{4 if is_right else 5}}}"
    verdict = verdict_of([giving(5.0), own], completion, name, reward_weights=[1, 2])
    assert (verdict.correct, verdict.score, verdict.success) == (is_right, 5 + 2 * is_right, STATED)
    assert verdict.rewards == {"lambda": 5, own: is_right}


def test_a_built_in_task_decides_success_also_when_it_gives_no_reward():
    verdict = verdict_of(giving(0.25), r"\boxed{4}", "gsm8k")
    assert (verdict.correct, verdict.score) == (True, 0.25)


def test_a_mix_asks_the_functions_of_the_problems_own_part():
    parts = {"a": {"name": "custom", "train": [ROW], "verifier": lambda completions: [len(completions)] * 2}}
    mix = Task.parse({"name": "mix", "tasks": parts})
    verdicts = asyncio.run(mix.judge_group(mix.problems("train")[0], [EpisodeResult("", (), Verdict.of(False))] * 2))
    assert [verdict.score for verdict in verdicts] == [2, 2]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": "gsm8k", "verifier": ["math", "a.py:f"]}, "'math' is neither file.py:function nor 'gsm8k'"),
        ({"name": "gsm8k", "verifier": "a.py:f", "correct_at": 1}, "gsm8k decides what is correct"),
        ({"name": "gsm8k", "verifier": "a.py:f", "format_reward": 1}, "format_reward would do nothing"),
        ({"name": "gsm8k", "reward_weights": [1]}, "reward_weights would do nothing"),
        ({"name": "custom", "verifier": ["math", "number"]}, "one built-in verifier at most"),
        ({"name": "custom", "verifier": ["math", "math", "a.py:f"]}, "lists math twice"),
        ({"name": "custom", "verifier": ["a.py:f", "a.py:g"], "reward_weights": 1}, "1 weights, and verifier 2"),
        ({"name": "custom", "verifier": []}, "must be a name"),
        ({"name": "custom", "verifier": False, "test": "rows.jsonl"}, "test would do nothing without a verifier"),
        ({"name": "agent", "verifier": False, "harness": "a.py:f"}, "cannot be turned off"),
    ],
)
def test_settings_that_cannot_work_are_refused(table, message):
    with pytest.raises(EtudeError, match=message):
        Task.parse(table)


def test_a_users_task_may_give_these_settings_names_a_meaning_of_its_own():
    class Mine(DatasetTask):
        verifier: str = "strict"
        timeout: int = 3

        def question(self, row):
            return "?"

        def grade(self, completion, row):
            return Verdict.of(self.verifier == "lenient")

    assert Mine(verifier="lenient", timeout=5).verify(Problem("", "", "", {}), "").correct


def test_a_subclass_that_defines_verify_has_the_last_word():
    class Doubled(Custom):
        def verify(self, problem, completion, tokens=()):
            return Verdict(True, 2 * super().verify(problem, completion, tokens).score)

    task, problem = Doubled(verifier=giving(0.25)), Problem("", "", "", ROW)
    result = EpisodeResult("", (), task.judge_reply(problem, ""))
    assert asyncio.run(task.judge_group(problem, [result])) == [Verdict(True, 0.5)]


def test_scoring_takes_adjacent_lines_of_one_row_as_a_group(tmp_path):
    (tmp_path / "mine.py").write_text("def size(completions): return [len(completions)] * len(completions)")
    task = {"name": "custom", "verifier": f"{tmp_path}/mine.py:size"}
    cases = [("line", {"task": task, "row": {"id": number}, "completion": ""}) for number in (1, 1, 1, 2, 1, 1)]
    assert [verdict.score for verdict, _ in labelled_verdicts(cases, 1)] == [3, 3, 3, 1, 2, 2]
