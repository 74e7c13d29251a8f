"""mini-swe-agent and OpenHands, as they come from PyPI, train on `bugs` and on a task of `etude swe build`.

Name the Pythons in which they are installed in ETUDE_TEST_MINI_SWE_AGENT_PYTHON and ETUDE_TEST_OPENHANDS_PYTHON.
"""

import json
import re

import pytest
import torch
import transformers
from tokenizers import AddedToken

import etude
from etude.runs.run import RunFolder
from tests.builders.swe.test_build import MODULE, built, history  # noqa: F401
from tests.rollout import scripted
from tests.sandbox.fixtures import bubblewrap  # noqa: F401

BUG = {"issue": "f.py should add", "source": "def f(a, b):\n    return a - b", "right": "+", "wrong": "-"}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_worker(folder, works, finish):
    """A real model, each of whose replies is one token. It draws one of `works`, and once it sees that, `finish`."""
    tokenizer = scripted.tokenizer()
    tokenizer.add_tokens([AddedToken(reply, normalized=False) for reply in (*works, finish)])
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1 << 16, **size)
    config.bos_token_id, config.eos_token_id = None, tokenizer.eos_token_id
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    embedding, head, attention = model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0].self_attn
    work = slice(-1 - len(works), -1)
    with torch.no_grad():
        # Feature 0 is always on. Feature 1 marks the work, and attention copies it to all that follows.
        embedding[:, 0], embedding[:, 1], attention.v_proj.weight[1], attention.o_proj.weight[1] = 1, 0, 0, 0
        embedding[work, 1], attention.v_proj.weight[1, 1], attention.o_proj.weight[1, 1] = 1, 1, 1e5
        head[work, 0], head[-1, 1] = 8, 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["bugs", "r2e_gym"])
@pytest.mark.parametrize("agent", ["mini_swe_agent", "openhands"])
def test_an_unmodified_agent_trains_with_its_commands_in_the_sandbox(agent, kind, program, request, tmp_path):
    harness = {"name": agent, "python": program(f"{agent}-python")}
    rows, file = ([BUG], "f.py") if kind == "bugs" else (str(request.getfixturevalue("built")), MODULE)
    shell, finish = "terminal", call("finish", message="Done.")
    if agent == "mini_swe_agent":
        shell, finish = "bash", call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    looking = f"cat {file} /proc/net/dev; ls {tmp_path}"
    works = [call(shell, command=f"sed -i 's/{old}/+ b/' {file}; {looking}") for old in ("- b", "- .")]
    name = save_worker(tmp_path / "model", works, finish)
    run = etude.train(
        out=tmp_path / "run",
        quiet=True,
        steps=1,
        prompts_per_step=1,
        group_size=1,
        model={"name": name, "device": "cpu", "dtype": "float32", "lora": False},
        task={"name": kind, "train": rows, "test": False, "harness": harness},
        sampling={"max_tokens": 1},
        objective={"name": "grpo", "advantage": {"baseline": "none", "scale": "none"}},  # so that one episode will do
    )

    [attempt] = RunFolder(run.path).rollouts(1)
    assert (attempt["error"], attempt["correct"]) == (None, True), attempt["artefacts"]
    assert [attempt["metrics"][key] for key in ("turns", "segments", "agent_errors")] == [2, 1, 0], attempt["artefacts"]
    [seen] = (message["content"] for message in attempt["transcript"] if message["role"] == "tool")
    assert "return a + b" in seen
    assert f"{tmp_path}: No such file" in seen.replace("\\u0027", "").replace("'", "")
    assert re.findall(r"(\w+): +\d+ +\d+ ", seen) == ["lo"]
    assert run.metrics[0]["grad_norm"] > 0
