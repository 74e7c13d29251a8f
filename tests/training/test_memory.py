import json
from pathlib import Path

import pytest

from etude.models.outline import outline
from etude.training.memory import describe_memory, estimate
from etude.training.recipe import Recipe
from tests import tiny

CHECKPOINTS = Path(__file__).parents[1] / "fixtures/checkpoints"


def recipe_for(name, **model):
    return Recipe.resolve({"task": "arithmetic", "model": {"name": str(name), **model}})


@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "qwen3_moe", CHECKPOINTS / "dream"], ids=lambda kind: Path(kind).name
)
def test_weights_are_counted_from_the_configuration(model, kind):
    name = model(kind) if isinstance(kind, str) else str(kind)
    sizes = outline(recipe_for(name).model)
    assert sizes.parameters == sum(weight.numel() for weight in tiny.policy(name, lora=False).trained.values())
    assert sizes.in_adapter == (sum(each.numel() for each in tiny.policy(name).trained.values()))


def test_an_8b_model_needs_lora_or_several_gpus(tmp_path):
    config = json.loads((CHECKPOINTS / "llada/config.json").read_text())
    config |= {"d_model": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 32, "mlp_hidden_size": 12288}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_sequence_length": 4096}))

    def verdict(processes, **model):
        return describe_memory(recipe_for(tmp_path, activation_checkpointing=True, **model), processes, 1, 80)[0]

    assert "It fits" in verdict(1)
    assert "It does not fit. Use LoRA, or shard" in verdict(1, lora=False)
    assert "It fits" in verdict(8, lora=False)


def test_a_row_holds_every_reply_of_an_episode(model):
    def row(task):
        return estimate(Recipe.resolve({"task": task, "model": model("mamba"), "sampling": {"max_tokens": 10}}), 1).row

    repairs = {"name": "bugs", "limits": {"turns": 5}}
    assert row("arithmetic") == 256 + 10
    assert row(repairs) == row({"name": "mix", "tasks": ["arithmetic", repairs]}) == 256 + 50


def test_a_model_that_is_not_on_the_machine_is_not_fetched():
    [line] = describe_memory(recipe_for("nobody/no-such-model"), 1, 1, None)
    assert "hf download nobody/no-such-model config.json" in line
