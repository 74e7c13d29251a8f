import importlib.util
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from etude.config.recipes import read_recipe
from etude.core.errors import EtudeError
from etude.tasks.problems import fingerprint, overlap
from etude.tasks.task import Task
from etude.verifiers import reasoning_gym

EXAMPLE = Path(__file__).parents[3] / "examples/reasoning_gym.toml"


def gym(dataset, **settings):
    return Task.parse({"name": "reasoning_gym", "dataset": dataset, "train_size": 4, "test_size": 2, **settings})


def test_the_reward_is_that_of_score_answer_on_the_marked_answer():
    task = gym("chain_sum")
    problem = task.problems("train")[0]
    answer = problem.row["answer"]
    assert task.judge(problem, problem.solution).score == 1
    assert task.judge(problem, f"So \\boxed{{{answer}.00}}").correct  # chain_sum's own tolerance
    assert task.judge(problem, f"<think><answer>{answer}</answer></think> No idea.").score == 0

    wordy = f"<answer>It is {answer}</answer>"
    verdict = task.judge(problem, wordy)
    assert (verdict.correct, verdict.score) == (False, len(answer) / (len(answer) + 6))
    assert gym("chain_sum", partial_credit=0).judge(problem, wordy).score == 0


def test_a_scorer_that_accepts_any_answer_is_replaced():
    task = gym("game_of_life_halting", train_size=1)
    [problem] = task.problems("train")
    accepted = [own for own in ("True", "False", "x") if task.judge(problem, f"<answer>{own}</answer>").correct]
    assert accepted == [problem.row["answer"]]


def test_a_weighted_list_gives_each_data_set_its_share_and_its_settings():
    task = Task.parse(read_recipe(str(EXAMPLE))["task"] | {"train_size": 100, "test_size": 10})
    problems = task.problems("train")
    shares = {"short_sums": 40, "long_sums": 20, "leg_counting": 20, "gcd": 20}
    assert Counter(problem.domain for problem in problems) == shares
    assert {own.row["metadata"]["num_terms"] for own in problems if own.domain == "short_sums"} == {2, 3}
    assert all(task.judge(problem, problem.solution).correct for problem in task.problems("test"))
    assert fingerprint(Task.parse(task.to_table()).problems("train")) == fingerprint(problems)


def test_no_seed_trains_on_a_held_out_question_even_when_the_data_set_runs_out():
    few = {"name": "chain_sum", "config": {"max_terms": 2, "max_digits": 1}}  # It has 200 questions.
    train, test = gym(few, train_size=1000).problems("train"), gym(few, test_size=1000, seed=1).problems("test")
    assert 195 <= len(train) + len(test) <= 200
    assert overlap(train, test) == []


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("chain_sums", "Did you mean 'chain_sum'"),
        ("composite", "no data set 'composite'"),
        ({"name": "chain_sum", "config": {"max_term": 3}}, "Did you mean 'max_terms'"),
        ({"name": "chain_sum", "config": {"max_terms": 1}}, "max_terms must be >= min_terms"),
        (["gcd", "gcd"], "twice"),
    ],
)
def test_bad_settings_are_named(dataset, message):
    with pytest.raises(EtudeError, match=message):
        gym(dataset).check()


@pytest.mark.parametrize("name", ["spiral_matrix", "string_insertion", "countdown", "polynomial_multiplication"])
def test_an_answer_is_never_run_as_code(name, tmp_path):
    task = gym(name, train_size=1)
    [problem] = task.problems("train")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    spelled = "eval(" + "+".join(f"chr({ord(letter)})" for letter in code) + ")"
    assert [task.judge(problem, f"<answer>{own}</answer>").score for own in (code, spelled)] == [0, 0]
    assert not (tmp_path / "ran").exists()
    assert task.judge(problem, problem.solution).correct


@pytest.mark.parametrize(("name", "field"), reasoning_gym.ENTRY_FIELDS.items())
def test_a_row_is_never_run_as_code(name, field, tmp_path):
    task = gym(name, train_size=1)
    [problem] = task.problems("train")
    assert task.judge(problem, problem.solution).correct
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    row = {**problem.row, **({"answer": code} if field == "answer" else {"metadata": {field: code}})}
    with pytest.raises(EtudeError, match=f"evaluates '{field}'"):
        gym(name, train=[row]).problems("train")
    assert "evaluates" in task.judge(replace(problem, row=row), problem.solution).error
    assert not (tmp_path / "ran").exists()


def test_every_scorer_that_evaluates_its_answer_is_known():
    [folder] = importlib.util.find_spec("reasoning_gym").submodule_search_locations
    sources = {file.stem: file.read_text() for file in Path(folder).glob("*/*.py")}

    def calling(function):
        return {name for name, text in sources.items() if re.search(rf"\b{function}\(\w*answer", text)}

    assert calling("(?:eval|exec)") == reasoning_gym.READ_BY_EVAL
    assert calling("(?:parse_expr|sympify)") == reasoning_gym.READ_BY_SYMPY
