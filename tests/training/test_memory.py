"""The plan that fits a run to its devices. tests/gpu/test_fit.py holds its estimate to the real step."""

import re
from pathlib import Path

import pytest

import etude
from benchmarks.fit_models import write_model
from etude.config.overrides import override
from etude.core.errors import EtudeError
from etude.core.records import Problem
from etude.models.outline import outline
from etude.training import planning
from etude.training.memory import GIB, Hardware
from etude.training.planning import TooLargeError, describe_memory, plan_memory
from etude.training.recipe import Recipe
from tests import tiny

CHECKPOINTS = Path(__file__).parents[1] / "fixtures/checkpoints"


def recipe_for(name, changes=()):
    return Recipe.resolve(override({"task": "arithmetic", "model": {"name": str(name)}}, dict(changes)))


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """For Qwen3-8B with answers of 4,096 tokens."""
    name = write_model(tmp_path_factory.mktemp("qwen"), "Qwen3-8B")
    sizes = {}

    def remembered(settings):
        return sizes.get(settings.lora) or sizes.setdefault(settings.lora, outline(settings))

    def plan(gib, changes=(), processes=1, kind="gpu", problems=()):
        recipe = recipe_for(name, {"sampling.max_tokens": 4096, **dict(changes)})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planning, "outline", remembered)
            return plan_memory(recipe, Hardware(kind, gib * GIB, processes, 2), problems)

    return plan


def choices(plan):
    recipe = plan.recipe
    return recipe.micro_batch_tokens, plan.recomputed_layers(plan.estimate.largest_pass), bool(recipe.optimizer.offload)


@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "qwen3_moe", CHECKPOINTS / "llada2"], ids=lambda kind: Path(kind).name
)
def test_weights_are_counted_from_the_configuration(model, kind):
    name = model(kind) if isinstance(kind, str) else str(kind)
    sizes = outline(recipe_for(name).model)
    assert sizes.parameters == sum(weight.numel() for weight in tiny.policy(name, lora=False).trained.values())
    assert sizes.in_adapter == (sum(each.numel() for each in tiny.policy(name).trained.values()))


def test_less_memory_costs_smaller_passes_then_recomputation_then_offloading(plan):
    assert choices(plan(141)) == (None, 0, False)
    assert choices(plan(60)) == (4096, 0, False)
    tokens, recomputed, offloads = choices(plan(32))
    assert (tokens, offloads) == (4096, False)
    assert 0 < recomputed < 36
    assert choices(plan(80, {"model.lora": False}, processes=8))[2] is False
    assert choices(plan(80, {"model.lora": False}))[2] is True
    assert all(plan(gib).is_roomy for gib in (24, 32, 60, 141))


def test_a_short_pass_recomputes_nothing_and_a_longer_one_than_planned_more(plan):
    counts = [plan(32).recomputed_layers(tokens) for tokens in (512, 4352, 8192)]
    assert 0 == counts[0] < counts[1] < counts[2]


def test_the_users_own_settings_win(plan):
    assert choices(plan(32, {"micro_batch_tokens": 9000}))[0] == 9000
    assert choices(plan(141, {"model.activation_checkpointing": 0.5}))[1] == 18
    with pytest.raises(TooLargeError, match=r"model\.activation_checkpointing left unset"):
        plan(32, {"model.activation_checkpointing": False})
    with pytest.raises(TooLargeError, match=r"optimizer\.offload left unset"):
        plan(80, {"model.lora": False, "optimizer.offload": False})


def test_a_cpu_changes_nothing_that_would_change_a_number(plan):
    tight = plan(40, {"sampler_batch": 4}, kind="cpu")
    assert tight.recomputed_layers(tight.estimate.largest_pass) > 0
    assert tight.recipe == plan(400, {"sampler_batch": 4}, kind="cpu").recipe


def test_each_remedy_of_a_refusal_makes_the_run_fit(plan):
    whole = {"model.lora": False}
    with pytest.raises(TooLargeError, match="does not fit") as refusal:
        plan(16, whole)
    assert "model.lora=true with model.quantise=true" in str(refusal.value)
    assert plan(16, {"model.quantise": True}).is_roomy
    assert plan(int(re.search(r"(\d+) GiB for each", str(refusal.value))[1]), whole).is_roomy
    with pytest.raises(TooLargeError) as refusal:
        plan(40, whole)
    assert plan(40, whole, int(re.search(r"(\d+) such GPUs", str(refusal.value))[1])).is_roomy


def test_under_lag_the_cache_and_the_update_share_the_room(plan):
    lagging = plan(48, {"max_lag": 1})
    assert lagging.is_roomy
    assert lagging.cache_bytes < plan(48).cache_bytes
    assert choices(lagging)[1] > choices(plan(48))[1]


def test_a_row_holds_the_longest_prompt_and_every_reply_of_an_episode(plan):
    def row(task="arithmetic", problems=()):
        return plan(80, {"task": task, "sampling.max_tokens": 10}, problems=problems).estimate.row

    repairs = {"name": "bugs", "limits": {"turns": 5}}
    assert row() == 256 + 10
    assert row(repairs) == row({"name": "mix", "tasks": ["arithmetic", repairs]}) == 256 + 50
    assert row(problems=[Problem(str(size), "", "a" * size, {}) for size in (3, 2999)]) == 1000 + 10


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(recipe, tmp_path):
    name = write_model(tmp_path / "large", "Qwen3.5-397B-A17B", layers=40)  # it has no weights to read
    with pytest.raises(EtudeError, match="does not fit"):
        etude.train(recipe, model={"name": name, "lora": False}, out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_a_model_that_is_not_on_the_machine_is_not_fetched():
    [line] = describe_memory(recipe_for("nobody/no-such-model"), 1, 1, None)
    assert "hf download nobody/no-such-model config.json" in line
