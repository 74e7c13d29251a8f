"""What the published recipes keep when a task or an objective is named over them."""

import re
import shlex
from pathlib import Path

import pytest

from etude.config.overrides import override
from etude.config.recipes import parse_overrides, read_recipe
from etude.core.errors import EtudeError
from etude.sweep.grid import read_grid
from etude.training.recipe import Recipe

MINIMAL = {"model": "some/model", "task": "arithmetic"}


def resolved(command):
    name, *settings = shlex.split(command)
    return Recipe.resolve(override(read_recipe(name, Recipe), parse_overrides(settings), Recipe)).suited_to(True)


@pytest.mark.parametrize(
    ("command", "verifier"),
    [
        ("block-r1", "shaped"),
        ("block-r1 task.name=sudoku", "shaped"),
        ("llada-espo task=countdown", "shaped"),
        ("llada-d1 task.verifier=gsm8k", "gsm8k"),
        ("llada-d1 task.verifier=false", None),
        ("llada-d1 defaults.task=false", None),
        ("block-r1 task.name=guru", None),
        ("llada-just-grpo", None),
    ],
)
def test_the_authors_rewards_outlast_the_naming_of_a_task(command, verifier):
    recipe = resolved(command)
    assert recipe.task.verifier == verifier
    assert Recipe.resolve(recipe.to_table()).to_table() == recipe.to_table()


@pytest.mark.parametrize("sweep", ["benchmark-single", "benchmark-multi"])
def test_the_benchmark_trains_on_the_authors_rewards(sweep):
    jobs = read_grid(sweep, {"grid.model": "some/model", "grid.objective": "wd1"}).jobs
    recipes = [Recipe.resolve({key: job.settings[key] for key in job.settings.keys() - {"evaluate"}}) for job in jobs]
    assert {(recipe.task.verifier, recipe.objective.advantage.scale) for recipe in recipes} == {("shaped", "group")}


def test_an_objective_named_over_block_r1_has_its_settings_unless_they_are_set():
    scales = {"d1": "group", "wd1": "group", "gdpo": "group", "mdpo": "group", "espo": "none", "stable_drl": "none"}
    assert {name: resolved(f"block-r1 objective.name={name}").objective.advantage.scale for name in scales} == scales
    own = resolved("block-r1 objective=gdpo objective.advantage.scale=batch objective.estimator=one_step").objective
    assert (own.advantage.scale, own.estimator.name) == ("batch", "one_step")
    assert resolved("block-r1 objective=wd1").objective.advantage.softmax


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        (True, "defaults must be a table"),
        ({"objectiv": {}}, "Did you mean 'objective'"),
        ({"objective": {"wd2": {}}}, "'wd2', which is not built in"),
        ({"objective": {"wd1": 3}}, "defaults.objective.wd1 must be a table"),
    ],
)
def test_faulty_defaults_are_refused(defaults, message):
    with pytest.raises(EtudeError, match=message):
        Recipe.resolve({**MINIMAL, "defaults": defaults})


def test_every_trainer_type_has_a_command_that_is_valid():
    page = (Path(__file__).parents[2] / "docs/guides/migrating.md").read_text()
    commands = dict(re.findall(r"^\| `(\w+)` \| `etude train (.*)` \|$", page, re.MULTILINE))
    prefixes = dict(re.findall(r"^\| `(\w+)_X` \| X's, with `(.*)` \|$", page, re.MULTILINE))
    assert (len(commands), list(prefixes)) == (6, ["b1", "r1", "r1_b1", "br1", "br1_b1"])
    for objective, command in commands.items():
        for prefix, added in {"": "", **prefixes}.items():
            recipe = resolved(f"{command} {added}")
            schedule = {"": "fixed", "br1": "block_r1"}.get(first := prefix.partition("_")[0], first)
            assert (recipe.objective.name, recipe.blocks.name, recipe.task.verifier) == (objective, schedule, "shaped")
            assert bool(getattr(recipe.blocks, "b1", None)) == prefix.endswith("_b1")


@pytest.mark.parametrize(("denoises", "name"), [(False, "grpo"), (True, "d1")])
def test_setting_one_key_keeps_the_models_default_objective(denoises, name):
    table = {**MINIMAL, "objective": {"epochs": 3}, "stages": {"first": {"steps": 1}}}
    recipe = Recipe.resolve(table).suited_to(denoises)
    named = Recipe.resolve({**MINIMAL, "objective": {"name": name, "epochs": 3}}).objective
    assert recipe.objective == recipe.stages["first"].objective == recipe.suited_to(denoises).objective == named


def test_a_key_that_only_the_other_default_has_is_refused_once_the_model_is_known():
    recipe = Recipe.resolve({**MINIMAL, "objective": {"estimator": {"prompt_masking": 0}}})
    assert recipe.suited_to(True).objective.estimator.prompt_masking == 0
    with pytest.raises(EtudeError, match=r"objective\.estimator\.prompt_masking"):
        recipe.suited_to(False)
    with pytest.raises(EtudeError, match=r"is d1: .*Did you mean 'objective\.estimator\.prompt_masking'"):
        Recipe.resolve({**MINIMAL, "objective": {"estimator": {"prompt_maskng": 0}}})
