import codecs
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.config.overrides import override
from etude.config.recipes import parse_overrides, read_recipe
from etude.core.errors import EtudeError
from etude.objectives.objective import Objective
from etude.training.recipe import Recipe

MINIMAL = {"model": "some/model", "task": "arithmetic"}


def test_values_need_no_quotes():
    arguments = ["a=1e-5", "b.c=org/model", "d=[1, 2]", "e=False", "f=007", "g=2026-01-01", "h=x=y", 'i="12"', "j="]
    expected = [1e-5, "org/model", [1, 2], False, "007", "2026-01-01", "x=y", "12", ""]
    assert list(parse_overrides(arguments).values()) == expected


@given(st.lists(st.text("ab.=[]{}\"' \n1", max_size=12), max_size=4))
def test_any_override_is_applied_or_refused_with_a_message(arguments):
    try:
        Recipe.resolve(override(MINIMAL, parse_overrides(arguments)))
    except EtudeError:
        assert arguments
    else:
        assert not arguments


@pytest.mark.parametrize("naming", ["objective.name", "objective"])
def test_naming_another_component_selects_its_defaults(naming):
    table = {**MINIMAL, "objective": {"name": "grpo", "epochs": 4}}
    other = Recipe.resolve(override(table, {"objective.surrogate.low": 0.1, naming: "dapo"})).objective
    assert (other.name, other.epochs, other.surrogate.low, other.surrogate.high) == ("dapo", 1, 0.1, 0.28)
    assert Recipe.resolve(override(table, {naming: "grpo"})).objective.epochs == 4


@pytest.mark.parametrize("suffix", [".name", ""])
@pytest.mark.parametrize(
    ("table", "key", "own", "other"),
    [
        ({"objective": {"epochs": 4}}, "objective", "grpo", "dapo"),
        ({"blocks": {"size": 4}}, "blocks", "fixed", "b1"),
        ({"curriculum": {"refill": True}}, "curriculum", "shuffle", "posterior"),
        ({"objective": {"surrogate": {"high": 0.5}}}, "objective.surrogate", "clip", "reinforce"),
        ({"objective": {"name": "cispo", "surrogate": {"high": 0.5}}}, "objective.surrogate", "clipped_weight", "clip"),
    ],
)
def test_a_table_without_a_name_is_that_of_the_default_component(table, key, own, other, suffix):
    def named(name):
        return functools.reduce(dict.get, key.split("."), override(table, {key + suffix: name}, Recipe))

    assert named(other) == {"name": other}
    assert named(own) == {"name": own, **functools.reduce(dict.get, key.split("."), table)}


def test_a_nameless_table_is_dropped_by_a_stage_or_a_recipe_that_names_another_but_a_task_has_no_default(tmp_path):
    (tmp_path / "base.toml").write_text("objective.epochs = 4\ntask.shots = 2")
    (tmp_path / "own.toml").write_text('extends = "base.toml"\nobjective = "dapo"\ntask = "gsm8k"')
    table = read_recipe(tmp_path / "own.toml", Recipe)
    assert table == {"objective": {"name": "dapo"}, "task": {"name": "gsm8k", "shots": 2}}
    staged = Recipe.resolve({**MINIMAL, "objective": {"epochs": 4}, "stages": {"a": {"steps": 1, "objective": "sft"}}})
    assert (staged.objective.epochs, staged.stages["a"].objective.epochs) == (4, 1)


def test_the_diffusion_quickstart_takes_another_estimator():
    table = override(read_recipe("quickstart-diffusion"), {"objective.estimator.name": "bernoulli_elbo"})
    assert Recipe.resolve(table).objective.estimator.name == "bernoulli_elbo"


def test_a_component_made_in_python_names_itself_so_that_it_is_found_again(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("import etude\n\nclass Mine(etude.Objective):\n    depth: int = 1\n")
    made = Objective.find(f"{file}:Mine")(depth=3)
    assert made.name == f"{file}:Mine"
    assert Objective.parse(made.to_table()) == made


def test_another_model_keeps_the_recipes_model_settings():
    table = override({**MINIMAL, "model": {"name": "some/model", "lora": False}}, {"model.name": "other/model"})
    recipe = Recipe.resolve(table)
    assert (recipe.model.name, recipe.model.lora, recipe.optimizer.lr) == ("other/model", None, 1e-6)


def test_paths_start_where_they_were_written(recipe, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/test.jsonl").touch()
    monkeypatch.chdir(tmp_path / "work")
    task = Recipe.resolve(override(read_recipe("../recipe.toml"), {"task.test": "test.jsonl"})).task
    assert (task.train, task.test) == (str(tmp_path / "rows.jsonl"), str(tmp_path / "work/test.jsonl"))
    assert task.verifier == f"{tmp_path / 'reward.py'}:vowels"


@pytest.mark.parametrize("encode", [lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_recipe_saved_on_another_system_reads_the_same(recipe, encode, newline):
    clean = read_recipe(recipe)
    recipe.write_bytes(encode(recipe.read_text().replace("\n", newline)))
    assert read_recipe(recipe) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = 1\nmodel.name = \u201cx\u201d", "line 2.*\n.*\n.*plain quotes"),
        ("steps = 1\nsteps = 2\n", "line 2"),
        ("a = " + "[" * 5000 + "]" * 5000, "more than 32 deep"),
        ("#" * 5_000_000, "too large"),
        ("a." * 500_000 + "a = 1", "more than 32 deep"),
        ("a = { " + '"a" . ' * 100_000, "more than 32 deep"),
        ("steps = 0x" + "f" * 5000, "more than 4,300 digits"),
        (f'extends = "{"a" * 300}"', "no file can have the path"),
        ('extends = "~nobody-at-all/a.toml"', "neither a file nor a shipped recipe"),
    ],
    ids=["quotes", "twice", "deep", "large", "dotted", "quoted", "hexadecimal", "long name", "no home"],
)
def test_a_faulty_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(EtudeError, match=message):
        read_recipe(tmp_path / "bad.toml")


@pytest.mark.parametrize("key", ["task.train", "task.examples", "model.name"])
@pytest.mark.parametrize("path", ["a\0b", "a" * 300, "a/" * 3000], ids=["nul", "name", "path"])
def test_a_path_that_no_file_can_have_is_refused_by_its_key(key, path):
    with pytest.raises(EtudeError, match=f"{key}.*no file can have the path"):
        Recipe.resolve(override(MINIMAL, {key: path}))


def test_a_recipe_extends_a_file_beside_it_or_a_shipped_one(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "quickstart"\nsteps = 3\ntask = { name = "mix", "a.b" = 1 }')
    (tmp_path / "own.toml").write_text('extends = "base.toml"\nsampling.max_tokens = 9')
    table = read_recipe(tmp_path / "own.toml")
    assert (table["steps"], table["group_size"], table["task"]) == (3, 6, {"name": "mix", "a.b": 1})
    assert table["sampling"] == {"max_tokens": 9, "temperature": 1.0}
    (tmp_path / "base.toml").write_text('extends = "own.toml"')
    with pytest.raises(EtudeError, match="extends itself"):
        read_recipe(tmp_path / "own.toml")
