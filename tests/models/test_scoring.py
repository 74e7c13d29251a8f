"""The fast scoring path against each row run alone through plain transformers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from etude.core.views import View
from etude.models import readout
from etude.models.causal.pack import Pack
from tests import tiny


def ragged_views():
    """A preamble, prompts with several completions and with one, and lengths too far apart to be padded together."""
    random = np.random.default_rng(0)

    def tokens(count):
        return tuple(random.integers(0, tiny.VOCABULARY, count).tolist())

    preamble = tokens(9)
    lengths = {tokens(5): (7, 1, 3, 70, 7), tokens(11): (4, 4), tokens(2): (9,), (): (2, 5)}
    return [
        tiny.view(preamble + own, tokens(size), temperature=0.7) for own, sizes in lengths.items() for size in sizes
    ]


def weighted_sum(logprobs):
    return sum((row * torch.linspace(-1, 2, len(row))).sum() * (index - 3.5) for index, row in enumerate(logprobs))


def gradients(weights):
    return torch.cat([weight.grad.flatten() for weight in weights])


def assert_close(first, second, tolerance=1e-5):
    assert second.norm() > 0
    assert (first - second).norm() <= tolerance * second.norm()


@pytest.mark.parametrize("kind", [*tiny.SHARING, *tiny.SEPARATE])
def test_values_and_gradients_equal_those_of_each_row_alone(model, kind):
    policy, views = tiny.policy(model(kind), lora=False), ragged_views()
    plain = tiny.plain_model(model(kind))
    fast = [scores.logprobs for scores in policy.score(views)]
    alone = [tiny.plain_logprobs(plain, view.prompt, view.tokens, 0.7) for view in views]
    weighted_sum(fast).backward()
    weighted_sum(alone).backward()

    assert policy.network.shares_prompts == (kind in tiny.SHARING)
    assert_close(torch.cat(fast), torch.cat(alone))
    assert_close(gradients(policy.trained.values()), gradients(plain.parameters()), 1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2", "falcon", "qwen3_5_moe_text"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_adapter_equals_pefts_own_layers(model, tmp_path, kind, checkpointing):
    from peft import PeftModel

    policy, views = tiny.nudge(tiny.policy(model(kind), activation_checkpointing=checkpointing)), ragged_views()
    policy.save(tmp_path)
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model(kind)), tmp_path, is_trainable=True)
    weighted_sum([scores.logprobs for scores in policy.score(views)]).backward()
    weighted_sum([tiny.plain_logprobs(plain.eval(), view.prompt, view.tokens, 0.7) for view in views]).backward()

    trained = (weight for weight in plain.parameters() if weight.requires_grad)
    assert_close(gradients(policy.trained.values()), gradients(trained), 1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma2", "gemma3_text", "gpt2", "qwen3_5_moe_text"])
@pytest.mark.parametrize("lora", [False, True])
def test_bfloat16_follows_float32_and_trains_float32_weights(tmp_path, kind, lora):
    # With every expert active, rounding cannot flip a router's choice.
    name = tiny.save_model(tmp_path, kind, **{"num_experts_per_tok": 4} if "moe" in kind else {})
    results = []
    for dtype in ("bfloat16", "float32"):
        policy = tiny.policy(name, dtype=dtype, lora=lora)
        logprobs = [scores.logprobs for scores in policy.score(ragged_views())]
        weighted_sum(logprobs).backward()
        results.append((torch.cat(logprobs), gradients(policy.trained.values())))
        assert policy.network.shares_prompts == (kind in tiny.SHARING)
        assert {weight.dtype for weight in policy.trained.values()} == {torch.float32}
    (rough, rough_gradient), (exact, exact_gradient) = results
    assert not torch.equal(rough, exact)
    assert_close(rough, exact, 0.05)
    assert torch.cosine_similarity(rough_gradient, exact_gradient, dim=0) > 0.9


def saved_for_backward(compute):
    """The elements that autograd holds on to, besides weights."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()) or kept, lambda kept: kept):
        compute()
    return sum(sizes)


def test_activation_checkpointing_keeps_less(model):
    kept = [
        saved_for_backward(lambda on=on: tiny.policy(model(), activation_checkpointing=on).score(ragged_views()))
        for on in (False, 0.5, True)
    ]
    assert kept[2] < kept[0] / 4
    assert kept[2] < kept[1] < kept[0]


def test_dropout_never_acts(tmp_path):
    name = tiny.save_model(tmp_path, "gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    policy = tiny.nudge(tiny.policy(name, activation_checkpointing=True))
    first, second = (torch.cat([scores.logprobs for scores in policy.score(ragged_views())]) for _ in range(2))
    assert torch.equal(first, second)


def test_logits_exist_only_for_scored_positions_a_chunk_at_a_time(tmp_path, monkeypatch):
    vocabulary = 5000
    monkeypatch.setattr(readout, "CPU_CHUNK", 8 * vocabulary)
    policy = tiny.policy(tiny.save_model(tmp_path, vocab_size=vocabulary), lora=False)
    tokens = tuple(range(10, 70))
    views = [View((4,) * 50, tokens, tuple(range(0, 60, 2)), tokens[::2], entropy=True)]
    head, rows = policy.network.module.lm_head, []
    head.register_forward_hook(lambda module, inputs, output: rows.append(output.numel() // vocabulary))

    states = policy.network.read(views).detach().requires_grad_()
    scores = []
    kept = saved_for_backward(lambda: scores.extend(readout.read_out(policy.network, states, views)))
    chunked = torch.autograd.grad(scores[0].logprobs.sum() + scores[0].entropy.sum(), [states, head.weight])
    assert rows[:4] == [8, 8, 8, 6]
    assert max(rows) == 8
    assert kept < vocabulary

    plain = torch.distributions.Categorical(logits=head(states))
    logprobs = plain.log_prob(torch.tensor(views[0].targets))
    assert_close(scores[0].logprobs, logprobs)
    assert_close(scores[0].entropy, plain.entropy())
    expected = torch.autograd.grad(logprobs.sum() + plain.entropy().sum(), [states, head.weight])
    for first, second in zip(chunked, expected, strict=True):
        assert_close(first, second)


def test_a_prompt_and_a_preamble_are_packed_once():
    preamble = tuple(range(20))
    sequences = [((*preamble, 30, 31), (1, 2)), ((*preamble, 30, 31), (3,)), ((*preamble, 40), (5, 6, 7))]
    assert Pack(sequences, torch.device("cpu")).tokens.numel() == 20 + 2 + 2 + 1 + 1 + 3


runs = st.lists(st.integers(0, 2), max_size=4).map(tuple)


@given(st.lists(st.tuples(runs, runs), min_size=1, max_size=8), st.sampled_from([1, 10]))
def test_a_pack_holds_every_sequence_in_order(sequences, preamble):
    sequences = [((7,) * preamble + prompt, rest) for prompt, rest in sequences]
    pack = Pack(sequences, torch.device("cpu"))
    for (prompt, rest), places in zip(sequences, pack.places(), strict=True):
        assert tuple(pack.tokens[0, places].tolist()) == prompt + rest
        assert pack.positions[0, places].tolist() == list(range(len(places)))
