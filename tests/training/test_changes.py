"""What may change between a run's start and its resumption."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

import etude
from etude import EtudeError
from etude.cli import app
from etude.launch.interruption import handling_stop_signals
from etude.runs.run import RunFolder
from tests import tiny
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


@pytest.fixture
def project(recipe, model, tmp_path, monkeypatch):
    """The working folder, which holds the recipe, its files and its model."""
    shutil.copytree(model(), tmp_path / "a/base")
    for name in ("rows.jsonl", "test.jsonl", "reward.py"):
        shutil.move(tmp_path / name, tmp_path / "a")
    (tmp_path / "a/recipe.toml").write_text(recipe.read_text().replace(model(), "base"))
    monkeypatch.chdir(tmp_path / "a")
    return tmp_path / "a"


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_project_opens_and_resumes_exactly(project, move, monkeypatch):
    settings = {"objective": {"kl": True}, "eval": False, "keep_checkpoints": 9}
    unbroken = outcome(train(project / "recipe.toml", "unbroken", steps=2, **settings).path)
    reply = etude.generate(train(project / "recipe.toml", "runs/one", steps=1, **settings).path, "say")
    monkeypatch.chdir(moved := Path(move(project, project.parent / "b")))
    assert etude.generate("runs/one", "say") == reply
    assert etude.evaluate("runs/one", task={"verifier": "reward.py:vowels"}, quiet=True).rows[0]["overlap"] == 0
    assert outcome(train(moved / "recipe.toml", "runs/one", steps=2, **settings).path) == unbroken

    shutil.rmtree(project, ignore_errors=True)
    monkeypatch.chdir(moved := moved.rename(project.parent / "c"))
    adapter = etude.Run("runs/one").export("adapter", checkpoint=1, adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(moved / "base")


def test_a_run_that_lists_no_places_resumes_in_a_moved_project_but_not_on_another_model(project, model, monkeypatch):
    settings = {"model": {"lora": False, "name": "./first/final"}, "eval": False}
    for name in ("first", "second"):
        shutil.copytree(model(), project / name / "final")
    (train(project / "recipe.toml", steps=1, **settings).path / "places.json").unlink()
    monkeypatch.chdir(moved := project.rename(project.parent / "b"))
    assert len(list(train(moved / "recipe.toml", steps=2, **settings).metrics)) == 2
    shutil.rmtree("first")
    with pytest.raises(EtudeError, match=r"model\.name: .*first/final.*second/final"):
        train(moved / "recipe.toml", steps=3, eval=False, model={"lora": False, "name": "./second/final"})


def test_a_lora_run_that_lists_no_places_finds_its_base_in_a_moved_project(project, monkeypatch):
    settings = {"model": {"lora": True}, "eval": False}
    unbroken = outcome(train(project / "recipe.toml", "unbroken", steps=2, **settings).path)
    (train(project / "recipe.toml", steps=1, **settings).path / "places.json").unlink()
    monkeypatch.chdir(moved := project.rename(project.parent / "b"))
    assert outcome(train(moved / "recipe.toml", steps=2, **settings).path) == unbroken


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a model the newest commit of `someone/tiny`, in a cache that stands in for the hub."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--someone--tiny"

    def commit(digit, **changes):
        tiny.save_model(repository / "snapshots" / (digit * 40), **changes)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(digit * 40)

    return commit


@pytest.mark.parametrize("lora", [True, False])
def test_a_hub_model_stays_at_the_commit_that_the_run_began_with(recipe, publish, lora):
    settings = {"model": {"name": "someone/tiny", "lora": lora}, "objective": {"kl": True}, "eval": False}
    publish("1")
    unbroken, run = train(recipe, "unbroken", steps=2, **settings), train(recipe, steps=1, **settings)
    first, reply = (etude.generate(name, "say", sampling={"max_tokens": 8}) for name in ("someone/tiny", unbroken.path))
    publish("2", initializer_range=0.5)
    assert etude.generate("someone/tiny", "say", sampling={"max_tokens": 8}) != first
    assert outcome(train(recipe, steps=2, **settings).path) == outcome(unbroken.path)
    assert etude.generate(run.path, "say") == reply
    [row] = etude.evaluate(run.path, checkpoint=0, task="arithmetic", problems=1, out=run.path.parent / "e").rows
    assert row["model"] == f"someone/tiny@{'1' * 40}"
    assert etude.generate(row["model"], "say", sampling={"max_tokens": 8}) == first


def test_each_run_in_a_chain_draws_in_an_order_of_its_own_and_keeps_to_it(recipe, model):
    def drawn(run, step):
        return tuple(attempt["problem"] for attempt in run.rollouts(step))

    settings = {"rows": [{"prompt": f"say {number}"} for number in range(50)], "eval": False, "group_size": 2}
    runs = [train(recipe, "first", steps=1, **settings)]
    for name in ("second", "third"):
        runs.append(train(recipe, name, steps=1, model={"name": str(runs[-1].path)}, **settings))
    assert len({drawn(run, 1) for run in runs}) == 3
    settings["model"] = {"name": str(runs[1].path)}
    unbroken = train(recipe, "unbroken", steps=2, **settings)
    shutil.rmtree(runs[1].path)
    assert drawn(train(recipe, "third", steps=2, **settings), 2) == drawn(unbroken, 2)


def test_closing_the_terminal_saves_the_run(recipe):
    run, (terminal, own) = RunFolder(recipe.parent / "run"), pty.openpty()
    os.set_blocking(terminal, False)
    command = ["train", recipe, "steps=9999", "checkpoint_every=9999", "eval=false", "--out", run.path]
    # Opening a terminal makes it that of a session's leader, so the system itself sends the SIGHUP.
    script = f"import os, etude.cli; os.open({os.ttyname(own)!r}, os.O_RDWR); etude.cli.main()"
    process = subprocess.Popen([sys.executable, "-c", script, *command], stdout=own, stderr=own, start_new_session=True)
    while not list(run.metrics):
        assert process.poll() is None
        with suppress(BlockingIOError):
            os.read(terminal, 2**16)
        time.sleep(0.01)
    os.close(own)
    os.close(terminal)
    assert process.wait() == 128 + signal.SIGHUP
    assert run.checkpoints.steps() == [len(list(run.metrics))]


def test_under_nohup_a_hangup_stays_ignored():
    before, received = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    try:
        with handling_stop_signals(received.append):
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert received == [signal.SIGTERM]
