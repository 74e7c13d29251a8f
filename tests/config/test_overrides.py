"""An override changes what it names, and loses nothing else."""

import tomllib
from typing import get_args

import pytest
import tomli_w

from etude.config.components import Component
from etude.config.overrides import NOT_COMPONENTS, override
from etude.config.recipes import read_recipe
from etude.core.errors import EtudeError
from etude.core.settings import Settings
from etude.curricula.curriculum import Curriculum
from etude.objectives.objective import Objective
from etude.tasks.task import Task
from etude.training.recipe import Recipe

MINIMAL = {"model": "some/model", "task": "arithmetic"}
MIX = {"name": "mix", "tasks": ["arithmetic", {"name": "countdown", "train_limit": 7}]}


def resolved(*layers):
    table = MINIMAL
    for layer in layers:
        table = override(table, layer, Recipe)
    return Recipe.resolve(table)


def test_overriding_changes_neither_table():
    table, changes = {"task": {"name": "a", "b": {"c": 1}}}, {"eval": {}, "eval.every": 1, "task.b.c": 2}
    assert override(table, changes) == {"task": {"name": "a", "b": {"c": 2}}, "eval": {"every": 1}}
    assert (table["task"]["b"], changes["eval"]) == ({"c": 1}, {})


def test_headers_with_no_keys_under_them_keep_what_is_extended(tmp_path):
    base = read_recipe("quickstart")
    headers = [key for key, value in base.items() if isinstance(value, dict)]
    assert "optimizer" in headers
    (tmp_path / "own.toml").write_text('extends = "quickstart"\n' + "".join(f"[{key}]\n# a = 1\n" for key in headers))
    assert read_recipe(tmp_path / "own.toml") == base


@pytest.mark.parametrize("changes", [{"eval": True}, {"eval": {}}, {"model": {"lora": True}}, {"objective": {}}])
def test_turning_on_what_is_on_keeps_its_settings(changes):
    table = {"eval": {"every": 3}, "model": {"lora": {"rank": 4}}, "objective": "dapo"}
    assert override(table, changes) == table


@pytest.mark.parametrize("on", [True, {}])
def test_false_turns_a_table_off_or_empties_it_and_can_be_undone(on):
    table = override(MINIMAL, {"eval.every": 3, "model.chat_options.enable_thinking": False})
    off = override(table, {"eval": False, "model.chat_options": False})
    assert (Recipe.resolve(off).eval, Recipe.resolve(off).model.chat_options) == (None, {})
    assert Recipe.resolve(override(off, {"eval": on})).eval.every == 50


def test_a_key_changes_an_object_from_python_and_only_another_name_replaces_it():
    class Mine(Curriculum):
        name: str = "mine"
        level: int = 0

        def build(self, problems, seed, group_size=8):
            raise NotImplementedError

    table = {"curriculum": Mine(level=2, refill={"cap": 2})}
    changed = override(table, {"curriculum": {"name": "mine", "refill.patience": 9}})["curriculum"]
    assert changed == Mine(level=2, refill={"cap": 2, "patience": 9})
    assert override(table, {"curriculum": {"name": "shuffle"}}) == {"curriculum": {"name": "shuffle"}}
    with pytest.raises(EtudeError, match=r"curriculum\.levl"):
        override(table, {"curriculum.levl": 1})


def test_a_stage_changes_a_copy_of_an_object_which_is_checked_once_it_has_every_key():
    mix = Task.parse(MIX | {"weights": {"arithmetic": 1, "countdown": 1}})
    objective = {"name": "grpo", "reference_sync.every": 5, "kl.beta": 0.1}  # the first needs the second
    stage = {"steps": 1, "task.weights.arithmetic": 9, "objective": objective}
    recipe = resolved({"task": mix, "objective": Objective.parse({"name": "grpo", "epochs": 3}), "stages.warm": stage})
    warm = recipe.stages["warm"]
    assert [own.weights["arithmetic"] for own in (mix, recipe.task, warm.task)] == [1, 1, 9]
    assert (warm.objective.epochs, warm.objective.kl.beta, recipe.objective.kl) == (3, 0.1, None)


def test_the_keys_of_a_mixs_part_change_it_also_where_the_parts_are_a_list():
    def limits(changes):
        return {label: own.train_limit for label, own in resolved({"task": MIX}, changes).task.tasks.items()}

    assert limits({"task.tasks.arithmetic.train_limit": 5}) == {"arithmetic": 5, "countdown": 7}
    assert limits({"task.tasks": {}}) == {"arithmetic": None, "countdown": 7}
    assert limits({"task.tasks.arithmetic": False}) == {"countdown": 7}
    assert limits({"task.tasks": ["countdown"]}) == {"countdown": None}
    with pytest.raises(EtudeError, match="names math twice"):
        override({"tasks": ["math", "math"]}, {"tasks.math.shots": 1})


def test_renaming_what_is_no_component_keeps_its_settings():
    table = {"trackers": {"wandb": {"name": "a", "mode": "offline"}}}
    assert override(table, {"trackers.wandb.name": "b"})["trackers"]["wandb"] == {"name": "b", "mode": "offline"}


def test_every_table_with_a_name_is_a_component_or_known_not_to_be():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    def kinds(annotation):
        own = [annotation] if isinstance(annotation, type) and issubclass(annotation, Settings) else []
        return own + [kind for inner in get_args(annotation) for kind in kinds(inner)]

    for base in Component.__subclasses__():
        if base.__module__.startswith("etude."):
            list(map(base.find, base.names()))
    named = {
        key
        for settings in family(Settings)
        if settings.__module__.startswith("etude.")
        for key, field in settings.model_fields.items()
        if any("name" in kind.model_fields and not issubclass(kind, Component) for kind in kinds(field.annotation))
    }
    assert named - NOT_COMPONENTS == {"dataset"}  # reasoning-gym's, whose config suits one name only


@pytest.mark.parametrize(
    ("shared", "stage"),
    [
        ({"model.chat_options.enable_thinking": True}, {"model.chat_options": False}),
        ({"task": MIX}, {"task.tasks": ["countdown"]}),
        ({"objective.teacher": {"name": "a/b", "quantise": True}}, {"objective.teacher": {"name": "c/d"}}),
        ({"objective.kl.beta": 0.1}, {"objective.kl": False}),
    ],
)
def test_a_stored_stage_reads_back_as_it_ran(shared, stage):
    recipe = resolved(shared, {"stages.warm": {"steps": 1, **stage}})
    stored = Recipe.resolve(tomllib.loads(tomli_w.dumps(recipe.to_table())))
    assert stored.stages["warm"].to_table() == recipe.stages["warm"].to_table()
