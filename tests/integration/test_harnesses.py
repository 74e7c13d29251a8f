"""mini-swe-agent and OpenHands, as they come from PyPI, train on `bugs` and on a task of `etude swe build`.

Name the Pythons in which they are installed in ETUDE_TEST_MINI_SWE_AGENT_PYTHON and ETUDE_TEST_OPENHANDS_PYTHON.
"""

import json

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


def save_chooser(folder, replies):
    """A real model that draws evenly among these replies, each of which is one token of its vocabulary."""
    tokenizer = scripted.tokenizer()
    tokenizer.add_tokens([AddedToken(reply, normalized=False) for reply in replies])
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1 << 16, **size)
    config.bos_token_id, config.eos_token_id = None, tokenizer.eos_token_id
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[-len(replies) :, 0] = 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["bugs", "r2e_gym"])
@pytest.mark.parametrize("agent", ["mini_swe_agent", "openhands"])
def test_an_unmodified_agent_trains_with_its_commands_in_the_sandbox(agent, kind, program, request, tmp_path):
    harness = {"name": agent, "python": program(f"{agent}-python")}
    rows, file = ([BUG], "f.py") if kind == "bugs" else (str(request.getfixturevalue("built")), MODULE)
    # One reply repairs and looks around. The other gives up.
    work = f"sed -i 's/a - b/a + b/' {file}; cat {file} /proc/net/dev; ls {tmp_path}"
    if agent == "openhands":
        replies = [call("terminal", command=work), call("finish", message="No.")]
    else:
        replies = [call("bash", command=own) for own in (work, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    model = {"name": save_chooser(tmp_path / "model", replies), "device": "cpu", "dtype": "float32", "lora": False}
    task = {"name": kind, "train": rows, "test": False, "harness": harness, "limits": {"turns": 3}}
    # With this seed, one episode repairs and then finishes, and the other finishes at once.
    settings = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "sampling.max_tokens": 1, "seed": 1}
    run = etude.train(out=tmp_path / "run", model=model, task=task, quiet=True, **settings)

    failure, success = sorted(RunFolder(run.path).rollouts(1), key=lambda attempt: attempt["correct"])
    assert (failure["correct"], success["correct"]) == (False, True)
    for attempt in (failure, success):
        assert (attempt["error"], attempt["finish"]) == (None, "max_tokens")  # Replies have no stop token.
        assert (attempt["metrics"]["segments"], attempt["metrics"]["agent_errors"]) == (1, 0), attempt["artefacts"]
    seen = next(message["content"] for message in success["transcript"] if message["role"] == "tool")
    assert "return a + b" in seen
    assert f"'{tmp_path}': No such file" in seen.replace("\\u0027", "'")
    assert "lo:" in seen
    assert "eth" not in seen
    assert run.metrics[0]["grad_norm"] > 0
