import pytest
import torch
import torch.nn.functional as F

from etude.models.experts import grouped_linear, mix_experts

EXPERTS = 6


def mixture(states, chosen, weights, up, down):
    def experts(rows, ends):
        return grouped_linear(F.silu(grouped_linear(rows, up, ends)), down, ends)

    return mix_experts(states, chosen, weights, EXPERTS, experts)


def token_by_token(states, chosen, weights, up, down):
    inner = F.silu(torch.einsum("tkoi,ti->tko", up[chosen], states))
    return torch.einsum("tkoi,tki,tk->to", down[chosen], inner, weights)


def case(tokens, width, inner):
    """No token chooses the first expert or the last."""
    torch.manual_seed(0)
    shapes = [(tokens, width), (tokens, 2), (EXPERTS, inner, width), (EXPERTS, width, inner)]
    states, weights, up, down = (torch.randn(shape, requires_grad=True) for shape in shapes)
    return states, 1 + torch.rand(tokens, EXPERTS - 2).topk(2).indices, weights, up, down


@pytest.mark.parametrize("sizes", [(1, 16, 8), (13, 16, 2), (13, 5, 1)])
def test_grouped_experts_equal_each_token_alone_in_value_and_gradient(sizes):
    inputs = case(*sizes)
    leaves = [each for each in inputs if each.requires_grad]
    outputs = (compute(*inputs) for compute in (mixture, token_by_token))
    results = [(output, *torch.autograd.grad(output.sum(), leaves)) for output in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_shapes_do_not_depend_on_the_routing():
    """The meta device holds no values, so it fails on any that is read."""
    states, *others = (each.detach().to("meta").requires_grad_(each.requires_grad) for each in case(13, 16, 2))
    mixture(states, *others).sum().backward()
    assert (states.grad.shape, others[-1].grad.shape) == (states.shape, others[-1].shape)
