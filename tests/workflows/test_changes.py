"""What may change between a run's start and its resumption."""

import shutil

import pytest
from typer.testing import CliRunner

import etude
from etude import EtudeError
from etude.cli import app
from etude.runs.run import RunFolder
from tests.outcomes import contents, outcome

OBJECTIVE = "import etude\n\nclass Mine(etude.Objective.find('grpo')):\n    _depth = {}\n"


def train(recipe, name="run", **settings):
    usual = {"quiet": True, "group_size": 4, "sampler_batch": 16}
    return RunFolder(etude.train(recipe, out=recipe.parent / name, **usual | settings).path)


def pay(recipe, expression):
    (recipe.parent / "reward.py").write_text(f"def vowels(completion, row):\n    return {expression}\n")


def test_an_edited_reward_is_refused_by_name_and_once_accepted_is_scored_afresh(recipe):
    pay(recipe, "True")
    run = train(recipe, steps=2)
    pay(recipe, "False")
    before = contents(run.path)
    with pytest.raises(EtudeError, match=r"reward\.py changed.*--accept-changes"):
        train(recipe, steps=4)
    assert contents(run.path) == before

    arguments = ["train", str(recipe), "steps=4", "group_size=4", "--out", str(run.path), "--accept-changes"]
    assert "Changed after step 2: reward.py" in CliRunner().invoke(app, arguments).stderr
    [change] = run.changes
    assert (change["step"], change["name"], change["affects_scores"]) == (2, "reward.py", True)
    assert change["before"] != change["after"]
    assert [(record["step"], record["pass@1"]) for record in run.evals] == [(0, 1), (2, 0), (3, 0), (4, 0)]
    assert '"pass@1": 1.0' in (run.path / "superseded/evals.jsonl").read_text()
    assert len(list(run.eval_attempts(2))) == 7
    assert run.checkpoints.choose("best") == 2
    assert list(train(recipe, steps=5).changes) == [change]


def test_a_new_rate_takes_effect_and_neither_it_nor_an_objective_affects_scores(recipe):
    (recipe.parent / "mine.py").write_text(OBJECTIVE.format(1))
    settings = {"objective": f"{recipe.parent}/mine.py:Mine", "group_size": 8}
    run = train(recipe, steps=2, **settings)
    shutil.copytree(run.path, recipe.parent / "same")
    evals = list(run.evals)
    (recipe.parent / "mine.py").write_text(OBJECTIVE.format(2))
    with pytest.raises(EtudeError, match=r"mine\.py changed"):
        train(recipe, steps=3, **settings)
    train(recipe, steps=3, optimizer={"lr": 0.02}, accept_changes=True, **settings)
    same = train(recipe, "same", steps=3, accept_changes=True, **settings)
    code, rate = run.changes
    assert (code["name"], code["affects_scores"]) == ("mine.py", False)
    assert rate == {"step": 2, "name": "optimizer.lr", "before": 0.01, "after": 0.02, "affects_scores": False}
    assert [step["lr"] for step in run.metrics] == [0.01, 0.01, 0.02]
    assert outcome(run.path)["tensors"] != outcome(same.path)["tensors"]
    assert list(run.evals)[:2] == evals
    with pytest.raises(EtudeError, match="seed: 0 -> 1"):
        train(recipe, steps=4, seed=1, optimizer={"lr": 0.02}, accept_changes=True, **settings)


def test_a_reward_that_broke_before_anything_was_learnt_is_mended_freely(recipe):
    pay(recipe, "row['prompt'].startswith('tell') or 1 / 0")
    with pytest.raises(EtudeError, match="division by zero"):
        train(recipe, steps=1)
    pay(recipe, "False")
    run = train(recipe, steps=1)
    assert (list(run.changes), [record["pass@1"] for record in run.evals]) == ([], [0, 0])


def test_a_change_moves_back_when_its_checkpoint_is_removed(recipe):
    settings = {"eval": False, "keep_checkpoints": 9}
    run = train(recipe, steps=2, **settings)
    train(recipe, steps=2, optimizer={"lr": 0.02}, accept_changes=True, **settings)
    shutil.rmtree(run.checkpoints.path(2))
    train(recipe, steps=2, optimizer={"lr": 0.02}, **settings)
    assert ([change["step"] for change in run.changes], [step["lr"] for step in run.metrics]) == ([1], [0.01, 0.02])


def test_a_finished_stage_may_inherit_the_new_rate_but_not_be_given_one(recipe):
    settings = {"eval": False, "accept_changes": True}
    train(recipe, steps=1, stages={"first": {"steps": 1}}, **settings)
    with pytest.raises(EtudeError, match=r"stages\.first\.optimizer\.lr"):
        train(recipe, steps=2, stages={"first": {"steps": 1, "optimizer": {"lr": 0.5}}}, **settings)
    run = train(recipe, steps=2, stages={"first": {"steps": 1}}, optimizer={"lr": 0.5}, **settings)
    assert [step["lr"] for step in run.metrics] == [0.01, 0.5]


def test_settings_that_cannot_change_the_weights_change_freely(recipe):
    train(recipe, steps=2)
    free = {"checkpoint_every": 7, "keep_checkpoints": 3, "eval": {"every": 1}, "task": {"timeout": 9}}
    run, unbroken = train(recipe, steps=3, **free), train(recipe, "unbroken", steps=3)
    assert (outcome(run.path)["tensors"], list(run.changes)) == (outcome(unbroken.path)["tensors"], [])
