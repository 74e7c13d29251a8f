import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from etude.core.errors import EtudeError
from etude.models.hardware import choose_device
from etude.models.loading import load_policy
from etude.models.settings import InferenceSettings
from tests import tiny

VIEW = tiny.view((4, 5, 6), (7, 8, 9))


def test_chat_and_plain_prompts_start_with_exactly_one_bos(model):
    renderer = tiny.policy(model()).renderer
    messages = [{"role": "user", "content": "hi"}]
    prompts = [
        renderer.encode_prompt("hi"),
        renderer.encode_prompt("hi", raw=True),
        renderer.encode_prompt("<s>hi", raw=True),
    ]
    assert [(prompt[0], prompt.count(tiny.BOS)) for prompt in prompts] == [(tiny.BOS, 1)] * 3
    assert renderer.encode_prompt(messages) == prompts[0] != prompts[1] == prompts[2]


def test_a_reply_ends_as_the_template_ends_it(model):
    chat, plain = (tiny.policy(model(), chat=on).renderer for on in (True, False))
    assert chat.stop_tokens == {tiny.EOS, tiny.END_OF_TURN}
    assert (chat.encode_answer("ok")[-1], plain.encode_answer("ok")[-1]) == (tiny.END_OF_TURN, tiny.EOS)
    assert chat.decode(chat.encode_answer("ok")) == "ok"


@pytest.mark.parametrize(
    "saved", [{}, {"use_dora": True}, {"target_modules": ["q_proj"]}, {"modules_to_save": ["lm_head"]}]
)
@pytest.mark.parametrize("lora", [False, {"rank": 4, "alpha": 8}, {"rank": 2}, None])
def test_a_saved_adapter_is_applied_exactly_once_whatever_is_trained_next(model, tmp_path, saved, lora):
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | saved)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model()), config).eval()
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data *= 2
    adapted.save_pretrained(tmp_path)
    inference = InferenceSettings(name=str(tmp_path), device="cpu", dtype="float32")
    policy = load_policy(inference) if lora is None else tiny.policy(str(tmp_path), lora=lora)
    expected = tiny.plain_logprobs(adapted, VIEW.prompt, VIEW.tokens)
    torch.testing.assert_close(policy.score([VIEW])[0].logprobs, expected, atol=1e-4, rtol=1e-4)


def test_lora_reaches_every_projection_and_no_router_or_head(model):
    adapted = {name.replace(".base_layer", "").split(".")[-4] for name in tiny.policy(model("qwen3_moe")).trained}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}
    assert len(tiny.policy(model()).trained) == 2 * 7 * 2


def drop_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def pickle_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def demand_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_weight, "model.layers.1.mlp.up_proj.weight"),
        (lambda folder: edit_config(folder, intermediate_size=40), "misshapen"),
        (pickle_weights, "safetensors"),
        (demand_own_code, "custom code"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"torn"), "cannot be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_faulty_model_is_refused_by_its_fault(tmp_path, damage, message):
    damage(Path(tiny.save_model(tmp_path)))
    with pytest.raises(EtudeError, match=message):
        tiny.policy(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_settings_that_do_not_fit_the_model_are_refused(model):
    with pytest.raises(EtudeError, match=r"no linear layer 'q_prj'. Did you mean 'q_proj'"):
        tiny.policy(model(), lora={"targets": ["v_proj", "q_prj"]})
    with pytest.raises(EtudeError, match="holds 256 tokens"):
        tiny.policy(model(), context=1000)
    for device in ("gpu", "cuda:99"):
        with pytest.raises(EtudeError, match=device):
            choose_device(device)


def test_a_multimodal_checkpoint_trains_on_text(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**tiny.SHARING["gemma3_text"], "vocab_size": tiny.VOCABULARY}
    config = Gemma3Config(
        text_config=text, vision_config={**vision, "image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    plain = AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    policy = tiny.policy(str(tmp_path))
    torch.testing.assert_close(policy.score([VIEW])[0].logprobs, tiny.plain_logprobs(plain, VIEW.prompt, VIEW.tokens))
    assert not any("vision" in name for name in policy.trained)


def test_longrope_is_kept_to_the_lengths_at_which_rows_do_not_affect_each_other(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 4.0}
    name = tiny.save_model(tmp_path, rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4})
    assert tiny.policy(name).renderer.context == 64


def test_chat_templates_get_their_options_and_a_fixed_date(tmp_path):
    name = tiny.save_model(tmp_path)
    tiny.tokenizer("{{ strftime_now('%Y') }}{{ mood }}").save_pretrained(name)
    renderer = tiny.policy(name, chat_options={"mood": "calm"}).renderer
    assert renderer.decode(renderer.encode_prompt("hi")) == "2025calm"
    with pytest.raises(EtudeError, match="moood would do nothing"):
        tiny.policy(name, chat_options={"moood": "calm"})
