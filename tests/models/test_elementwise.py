"""The fused norms and MLPs against transformers' own."""

import copy
import importlib
import re

import pytest
import torch
from transformers import LlamaConfig

from etude.models.elementwise import MLPS, NORMS, fuse_elementwise
from tests.models.test_scoring import assert_close, saved_for_backward

WIDTH, INNER = 16, 40


def plain_and_fused(name, activation="silu"):
    family = re.sub(r"(?<!^)(?=Moe|V3)", "_", name.removesuffix("RMSNorm").removesuffix("MLP")).lower()
    kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    config = LlamaConfig(hidden_size=WIDTH, intermediate_size=INNER, num_attention_heads=2, hidden_act=activation)
    torch.manual_seed(0)
    plain = kind(WIDTH, eps=0.1) if name in NORMS else kind(config, INNER) if "3_5" in name else kind(config)
    for weight in plain.parameters():
        torch.nn.init.normal_(weight)
    fuse_elementwise(fused := copy.deepcopy(plain))
    return plain, fused


@pytest.mark.parametrize("name", sorted(NORMS | MLPS))
@pytest.mark.parametrize("trained", [False, True])
def test_values_and_gradients_are_those_of_the_class_replaced(name, trained):
    plain, fused = (layer.requires_grad_(trained) for layer in plain_and_fused(name))
    states = (3 * torch.randn(5, 3, WIDTH) + 1).transpose(0, 1).requires_grad_()
    weights, results = torch.randn(3, 5, WIDTH), []
    for layer in (fused, plain):
        output, inputs = layer(states), [states, *(layer.parameters() if trained else ())]
        results.append([output, layer(states.detach()), *torch.autograd.grad(output, inputs, weights)])
    assert type(fused) is not type(plain)
    with torch.no_grad():
        assert torch.equal(fused(states.detach()), results[0][0])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_a_norm_of_bfloat16_states_differs_only_by_rounding(weights):
    plain, fused = (layer.to(weights) for layer in plain_and_fused("Qwen3RMSNorm"))
    states = torch.randn(7, WIDTH, dtype=torch.bfloat16)
    assert fused(states).dtype is plain(states).dtype
    assert_close(fused(states).float(), plain(states).float(), 0.01)


def test_an_mlp_keeps_one_activation_less():
    states = torch.randn(7, WIDTH, requires_grad=True)
    plain, fused = (saved_for_backward(lambda mlp=mlp: mlp(states)) for mlp in plain_and_fused("LlamaMLP"))
    assert plain - fused == 7 * INNER


def test_an_mlp_with_another_activation_is_left_alone():
    plain, fused = plain_and_fused("LlamaMLP", "gelu")
    assert type(fused) is type(plain)
