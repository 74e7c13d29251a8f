"""Run folders are users' data, so one that an earlier etude wrote must go on working."""

import functools
import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
from safetensors.numpy import load_file
from transformers import AutoTokenizer

import etude
from etude import EtudeError
from etude.config.overrides import override
from etude.config.recipes import read_recipe
from etude.runs.run import RunFolder
from etude.training.recipe import Recipe
from tests.rollout import templates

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


def as_format_1(marker):
    """The folder as the first release left it, which always wrote `correct_at` out and lacked some settings."""
    marker.write_text(json.dumps({"format": 1, "data": json.loads(marker.read_text())["data"]}))
    marker.with_name("places.json").unlink()
    config = tomllib.loads((file := marker.with_name("config.toml")).read_text())
    del config["sampling"]["min_p"]
    file.write_text(tomli_w.dumps(config))


@pytest.mark.parametrize("given", [{}, {"correct_at": 1.0}])
@pytest.mark.parametrize("reward", [lambda completion, row: 1.5, "exact"], ids=["function", "built in"])
def test_a_run_of_format_1_keeps_its_threshold_under_the_same_command(recipe, reward, given):
    rows = [{"prompt": "say", "answer": "a"}]
    settings = {"rows": rows, "test_rows": rows, "reward": reward, "out": recipe.parent / "run", "quiet": True}
    as_format_1(etude.train(recipe, steps=1, task={"correct_at": 1.0}, **settings).path / "run.json")
    for steps in (2, 3):
        run = etude.train(recipe, steps=steps, task=given, **settings)
        assert (run.config["task"]["correct_at"], run.metrics[-1]["pass_rate"]) == (1, reward != "exact")
    task = {"train": rows, "test": rows, "verifier": reward}
    assert etude.evaluate(run.path, task=task, out=recipe.parent / "e").rows[0]["pass@1"] == (reward != "exact")


LAGGED = {"max_lag": 1, "objective": {"name": "just_grpo"}}


@pytest.mark.parametrize(
    ("settings", "key", "former", "present"),
    [
        ({"objective": {"name": "opsd"}}, "objective.surrogate.cap", 0.05, False),
        (LAGGED, "objective.correction", False, True),
        (LAGGED | {"objective": {"name": "mdpo"}}, "objective.correction", False, True),
        ({"curriculum": {"name": "posterior"}}, "curriculum.headroom", 3.0, 1.0),
    ],
)
def test_a_run_of_format_1_keeps_its_defaults_unless_it_is_asked_for_others(tmp_path, settings, key, former, present):
    table = TABLE | settings
    begun = Recipe.resolve(override(table, {key: former}))
    run = begun_without(tmp_path, override(table, {key: former}))
    with pytest.raises(EtudeError, match=key):
        run.check(Recipe.resolve(table))
    as_format_1(tmp_path / "run.json")
    run.check(Recipe.resolve(table))
    assert run.as_begun(Recipe.resolve(table)) == begun
    with pytest.raises(EtudeError, match=key):
        run.check(Recipe.resolve(override(table, {key: present})))


def test_the_stored_settings_of_an_uncorrected_lagged_run_read_back_uncorrected(tmp_path):
    run = begun_without(tmp_path, override(TABLE | LAGGED, {"objective.correction": False}))
    assert Recipe.resolve(run.config()).objective.correction is None


def test_a_run_of_format_1_does_not_go_on_in_another_tool_format(recipe, model, tmp_path):
    def clock() -> str:
        """Tells the time."""

    folder = shutil.copytree(model(), tmp_path / "llama")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = templates.source("llama3_1").replace("<|eot_id|>", tokenizer.eos_token)
    tokenizer.save_pretrained(folder)
    task = {"name": "agent", "train": [{"prompt": "?", "answer": 1}], "tools": [clock], "limits": {"turns": 1}}
    settings = {"model": str(folder), "task": task, "out": tmp_path / "run", "quiet": True}
    etude.train(recipe, steps=1, **settings)
    as_format_1(etude.train(recipe, steps=2, **settings).path / "run.json")
    with pytest.raises(EtudeError, match=r"chose llama .* model\.tool_format=plain"):
        etude.train(recipe, steps=3, **settings)


def test_a_threshold_that_a_newer_run_was_given_cannot_be_left_out(recipe):
    table = read_recipe(recipe)
    run = begun_without(recipe.parent / "run", override(table, {"task.correct_at": 1.0}))
    with pytest.raises(EtudeError, match=r"task.correct_at: 1.0 -> 'unset'"):
        run.check(Recipe.resolve(table))


def test_an_evaluation_of_format_1_goes_on_under_the_same_command(model, tmp_path):
    task = {"name": "custom", "test": [{"prompt": "say"}], "verifier": lambda completion, row: 1.5}
    settings = {"out": tmp_path / "out", "quiet": True}
    first = etude.evaluate(model(), task=task | {"correct_at": 1.0}, lengths=[2], **settings)
    as_format_1(first.path / "evaluation.json")
    assert etude.evaluate(model(), task=task, lengths=[2, 3], **settings).rows[-1]["pass@1"] == 1
