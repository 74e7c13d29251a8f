import itertools

import pytest
import torch

from etude import EtudeError
from etude.learner.learner import Learner
from etude.learner.optimizer import OptimizerSettings
from etude.objectives.terms import Loss, Term
from tests import tiny
from tests.learner.test_learner import count_passes, gradient, learn, sampled_groups

OBJECTIVE = {"name": "grpo", "kl": True}


def exhaust(*_):
    torch.empty(2**60)  # the allocator's own error


def limit_memory(policy, most_tokens, backward, after=0):
    """Larger passes fail between the two layers: going backward, when the second already has its gradient."""
    passes = itertools.count()

    def watch(layer, inputs, output):
        if torch.is_grad_enabled() == backward and next(passes) >= after and output.shape[1] > most_tokens:
            output.register_hook(exhaust) if backward else exhaust()

    next(iter(policy.network.layers())).register_forward_hook(watch)


def prepared(model):
    policy = tiny.policy(model())
    reference = policy.copy_weights()
    return policy, sampled_groups(tiny.nudge(policy)), reference


@pytest.mark.parametrize(("backward", "after"), [(True, 0), (True, 1), (False, 0)])
def test_a_pass_that_runs_out_of_memory_is_split_and_counted_once(model, backward, after):
    policy, groups, reference = prepared(model)
    expected, whole = learn(policy, OBJECTIVE, groups, 10_000, reference=reference)

    policy, groups, reference = prepared(model)
    limit_memory(policy, 30, backward, after)
    with pytest.warns(UserWarning, match="ran out of memory. Going on"):
        metrics, split = learn(policy, OBJECTIVE, groups, 80, reference=reference)
    assert metrics == pytest.approx(expected, abs=1e-5)
    assert gradient(whole).norm() > 0
    torch.testing.assert_close(gradient(split), gradient(whole), atol=1e-5, rtol=1e-4)


def test_the_smaller_budget_is_remembered(model):
    policy, warnings = tiny.policy(model()), []
    limit_memory(policy, 30, backward=True)
    views = [tiny.view((4,), (token,) * 10) for token in range(5, 9)]
    update = [Term([view], lambda scores, view=view: Loss(scores[view].logprobs.sum(), 10)) for view in views]
    learner, passes = Learner(policy, OptimizerSettings(), None, warn=warnings.append), count_passes(policy)
    learner.learn([update, update], 1e-3)
    assert [size for size, _ in passes] == [4, *[1] * 8]
    assert ["micro_batch_tokens=20" in warning for warning in warnings] == [True]


def test_what_cannot_be_split_names_the_remedies_and_moves_no_weight(model):
    policy, groups, _ = prepared(model)
    before = policy.copy_weights()
    limit_memory(policy, 1, backward=True)
    with pytest.raises(EtudeError, match=r"cannot cut it further.*activation_checkpointing"):
        learn(policy, "grpo", groups, 1)
    assert all(map(torch.equal, before, policy.trained.values()))


def test_another_error_is_not_taken_for_a_lack_of_memory(model):
    view = tiny.view((4,), (5, 6))
    term = Term([view], lambda scores: Loss(scores[view].logprobs @ torch.ones(3), 2))
    with pytest.raises(RuntimeError, match="size"):
        Learner(tiny.policy(model()), OptimizerSettings(), None).learn([[term, term]], 1e-3)
