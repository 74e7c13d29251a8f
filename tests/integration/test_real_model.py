import torch
from transformers import AutoModelForCausalLM

import etude
from etude.runs.run import locate_model
from tests import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_pretrained_model_trains_on_gsm8k_and_exports_its_trained_logits(shared, tmp_path):
    run = etude.train(
        model=MODEL,
        task={"name": "gsm8k", "train": shared / "data/gsm8k", "test": shared / "data/gsm8k"},
        objective={"entropy_bonus": 0.01},  # so few tokens earn no reward, and the weights must move
        steps=10,
        prompts_per_step=1,
        group_size=2,
        sampling={"max_tokens": 6},
        eval={"problems": 2},
        out=tmp_path / "run",
    )
    assert all(step["grad_norm"] > 0 and step["verifier_errors"] == 0 for step in run.metrics)

    trained = tiny.policy(locate_model(str(run.path)))
    assert trained.network.shares_prompts
    prompt, answer = trained.renderer.encode_prompt("What is 2 + 3?"), trained.renderer.encode_answer("It is 5.")
    exported, base = (
        tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt, answer)
        for name in (run.export(tmp_path / "model"), MODEL)
    )
    torch.testing.assert_close(exported, trained.score([tiny.view(prompt, answer)])[0].logprobs, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(exported, base, atol=1e-2)
