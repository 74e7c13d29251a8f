"""Gated DeltaNet's kernels give what transformers' own torch code does, at a cost that follows the length."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from etude.models.causal import linear_attention


def inputs(tokens, device, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, tokens, 2, 32)] * 3 + [(2, tokens, 2)] * 2 + [(2, 2, 32, 32)]
    query, key, value, decay, beta, state = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    parts = (*(part.to(dtype) for part in (query, key, value)), -decay.sigmoid() / 10, beta.sigmoid().to(dtype), state)
    return [part.requires_grad_() for part in parts]


def run(rule, query, key, value, decay, beta, state):
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(query, key, value, g=decay, beta=beta, **options)


@pytest.fixture
def rule(load, monkeypatch):
    load("qwen3_5_moe_text")
    monkeypatch.setattr(linear_attention, "SEGMENT", 128)
    return qwen.torch_chunk_gated_delta_rule


def test_values_states_and_gradients_equal_the_plain_computation(rule, device):
    dtype, tolerance = (torch.bfloat16, 0.03) if device.type == "cuda" else (torch.float32, 1e-4)
    parts, results = inputs(300, device, dtype), []
    for each in (rule, inspect.unwrap(rule.fused)):
        output, state = run(each, *parts)
        results.append([output, state, *torch.autograd.grad(output.float().square().sum() + state.sum(), parts)])
    for ours, theirs in zip(*results, strict=True):
        assert (ours.float() - theirs.float()).norm() < tolerance * theirs.float().norm()


class Written(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements += sum(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result


def test_the_backward_pass_is_linear_in_the_length(rule, device):
    def written(tokens):
        output, _ = run(rule, *inputs(tokens, device, torch.bfloat16))
        with Written() as seen:
            output.sum().backward()
        return seen.elements

    assert written(1024) < 4.4 * written(256)
