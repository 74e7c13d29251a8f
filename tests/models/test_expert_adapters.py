"""LoRA on transformers' fused experts, and on a base in 4 bits."""

import zlib

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import etude
from etude.models.causal.experts import fused_experts
from etude.models.policy import Snapshot
from etude.models.quantisation import bitsandbytes
from tests import tiny

VIEW = tiny.view((0, 5, 9), (9, 7, 30, 5, 12, 20))
LORA = {"rank": 6, "alpha": 9}
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
OTHERS = {
    "mixtral": {**SIZES, "num_hidden_layers": 2, "num_local_experts": 4},
    # Transposed stacks with biases, and an activation of its own.
    "gpt_oss": {**SIZES, "num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    # Enough layers for peft to shorten the targets to `gate_proj` and the like, which it also takes for experts.
    "qwen2_moe": {**SIZES, "num_hidden_layers": 3, "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}


@pytest.fixture(autouse=True)
def _other_kinds(monkeypatch):
    monkeypatch.setattr(tiny, "SEPARATE", tiny.SEPARATE | OTHERS)


def scattered(completion, row):
    return zlib.crc32(completion.encode()) / 2**32


def logprobs(policy):
    return policy.score([VIEW])[0].logprobs


def plain(module):
    return tiny.plain_logprobs(module, VIEW.prompt, VIEW.tokens)


def in_peft(base, folder):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, is_trainable=True).eval()


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", *OTHERS])
def test_experts_are_adapted_by_default_with_the_values_and_gradients_of_peft(model, kind, tmp_path):
    policy = tiny.nudge(tiny.policy(model(kind), lora=LORA))
    assert any(".experts." in name for name in policy.trained)
    policy.save(tmp_path)
    theirs = in_peft(model(kind), tmp_path)
    ours, expected = logprobs(policy), plain(theirs)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    (ours.sum() + expected.sum()).backward()
    gradients = {name: weight.grad for name, weight in theirs.base_model.model.named_parameters()}
    for name, weight in policy.trained.items():
        torch.testing.assert_close(weight.grad, gradients[name], atol=1e-3, rtol=1e-3)

    again = tiny.policy(str(tmp_path), lora=LORA)
    assert again.adapter.active_peft_config.base_model_name_or_path == model(kind)  # it goes on as itself
    torch.testing.assert_close(logprobs(again), ours)
    torch.testing.assert_close(logprobs(tiny.policy(str(tmp_path), lora=False)), ours, atol=1e-4, rtol=1e-4)


def test_targets_choose_the_experts_or_leave_them_out(model):
    def adapted(*targets):
        return {name.split(".")[4] for name in tiny.policy(model("qwen3_moe"), lora={"targets": targets}).trained}

    assert adapted("experts") == {"experts"}
    assert adapted("q_proj") == {"q_proj"}


def test_a_run_that_began_without_adapters_on_its_experts_resumes_so(model, recipe, tmp_path):
    given = {"eval": False, "out": tmp_path / "run", "objective": {"kl": True}, "quiet": True, "reward": scattered}
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    etude.train(recipe, steps=1, model={"name": model("qwen3_moe"), "lora": {"targets": attention}}, **given)
    config = tmp_path / "run/config.toml"
    before, _, after = config.read_text().partition("targets = [")
    config.write_text(f"{before}targets = []{after.partition(']')[2]}")  # as the first release's defaults wrote it
    run = etude.train(recipe, steps=2, model={"name": model("qwen3_moe")}, **given)
    assert run.metrics[-1]["kl"] > 0
    [saved] = (tmp_path / "run/checkpoints").glob("*/adapter_config.json")
    assert not peft.PeftConfig.from_pretrained(saved.parent).target_parameters


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_5_moe_text"])
def test_a_base_in_4_bits_trains_as_its_rounded_weights_would(model, kind, tmp_path):
    policy, functional = tiny.nudge(tiny.policy(model(kind), quantise=True, lora=LORA)), bitsandbytes().functional
    policy.save(tmp_path)
    rounded = tiny.policy(str(tmp_path), lora=LORA)
    assert (logprobs(rounded) - logprobs(policy)).abs().max() > 1e-2
    module, seen = rounded.network.module, 0
    for name, layer in policy.network.module.named_modules():
        if isinstance(layer, bitsandbytes().nn.Linear4bit):
            weight, seen = functional.dequantize_4bit(layer.weight, layer.weight.quant_state), seen + 1
            module.get_submodule(name).weight.data = weight.T if kind == "gpt2" else weight
    assert seen >= 8
    for name, experts in fused_experts(policy.network.module).items():
        for stack, held in experts.four_bit.items():
            assert getattr(experts, stack).untyped_storage().nbytes() == 4
            getattr(module.get_submodule(name), stack).data = held.expand()
    ours, expected = logprobs(policy), logprobs(rounded)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    (ours.sum() + expected.sum()).backward()
    for name, weight in policy.trained.items():
        torch.testing.assert_close(weight.grad, rounded.trained[name].grad, atol=1e-3, rtol=1e-3)
    sampling = Snapshot(policy).network
    with torch.inference_mode():
        torch.testing.assert_close(sampling.read([VIEW]), policy.network.read([VIEW]))


def test_a_run_in_4_bits_samples_what_it_scores_and_resumes_and_exports(model, recipe, tmp_path):
    given = {"model": {"name": model("qwen3_moe"), "quantise": True}, "out": tmp_path / "run", "eval": False}
    for steps in (1, 2):
        run = etude.train(recipe, steps=steps, quiet=True, reward=scattered, **given)
    assert all(step["sampler_gap"] < 1e-4 and step["grad_norm"] > 0 for step in run.metrics)
    assert plain(AutoModelForCausalLM.from_pretrained(run.export(tmp_path / "out"))).isfinite().all()
