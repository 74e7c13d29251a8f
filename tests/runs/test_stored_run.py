"""Run folders are users' data, so one that an earlier etude wrote must go on working."""

import functools
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
from safetensors.numpy import load_file

import etude
from etude import EtudeError
from etude.core.recipes import override, read_recipe
from etude.runs.run import RunFolder
from etude.workflows.recipe import Recipe

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def stored(tmp_path):
    return etude.Run(shutil.copytree(FIXTURES / "run-format-1", tmp_path / "run"))


def test_it_opens_and_reports(stored):
    assert [step["step"] for step in stored.metrics] == [1, 2]
    assert "Latest checkpoint: step 2; best: step 2" in stored.summary()
    assert "checksum" in stored.report().read_text()
    [first, *_] = RunFolder(stored.path).eval_attempts(2)
    assert stored.generate(first["prompt"]) == first["completion"]


def test_it_resumes_with_its_draws_and_moments(stored):
    before = stored.metrics
    resumed = etude.train(stored.path / "config.toml", out=stored.path, steps=3, quiet=True)
    assert resumed.metrics[:2] == before
    assert resumed.metrics[2]["grad_norm"] > 0
    assert {attempt["draw"] for attempt in RunFolder(stored.path).rollouts(3)} == {4, 5}
    [moments] = stored.path.glob("checkpoints/step-000003/optimizer/*.safetensors")
    assert {count.item() for name, count in load_file(moments).items() if name.endswith("/step")} == {3}


def begun_without(folder, table, *keys):
    """The run as an etude that lacked those settings would have begun it."""
    run = RunFolder(folder)
    run.begin(Recipe.resolve(table).to_table(), {})
    config = tomllib.loads((folder / "config.toml").read_text())
    for key in keys:
        *tables, last = key.split(".")
        del functools.reduce(dict.get, tables, config)[last]
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    return run


TABLE = {"model": {"name": "any/model"}, "task": {"name": "checksum"}, "stages": {"first": {"steps": 1}}}


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("max_lag", {"max_lag": 1}),
        ("task.generate.largest", {"task.generate.largest": 5}),
        ("model.chat_options", {"model.chat_options.enable_thinking": False}),
        ("optimizer", {"optimizer.eps": 0.1}),
        ("stages.first.seed", {"stages.first.seed": 1}),
    ],
)
def test_a_newer_setting_is_accepted_at_its_default_only(tmp_path, key, change):
    run = begun_without(tmp_path, TABLE, key)
    run.check(Recipe.resolve(TABLE))
    with pytest.raises(EtudeError, match=rf"{next(iter(change))}: 'unset' ->"):
        run.check(Recipe.resolve(override(TABLE, change)))


def test_the_remedies_for_memory_and_time_need_no_new_run(recipe):
    table = read_recipe(recipe) | {"stages": {"first": {"steps": 1}}}
    remedies = {"micro_batch_tokens": 9, "sampler_batch": 1, "model.activation_checkpointing": True, "task.timeout": 99}
    run = begun_without(recipe.parent / "run", table)
    run.check(Recipe.resolve(override(table, remedies)))
    with pytest.raises(EtudeError, match=r"other settings:\n  task.correct_at"):
        run.check(Recipe.resolve(override(table, remedies | {"task.correct_at": 2})))
