import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.core.decoding import Decoding
from etude.core.records import Finish
from etude.inference.local import local_sampler
from etude.learner.learner import Learner
from etude.learner.micro_batches import pack
from etude.learner.optimizer import Optimizer, OptimizerSettings
from etude.objectives.objective import Objective
from etude.objectives.terms import Loss, Term
from tests import tiny

DECODING = Decoding(max_tokens=30, temperature=0.6)
OBJECTIVES = ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "mlperf", "sft"]
REWARDS = [[1, 0, 0.3, 0.3], [0.5] * 4, [0, 2, 1, 0]]


def sampled_groups(policy, rewards=REWARDS):
    """Real samples of ragged lengths, one of them truncated."""
    sampler, groups = local_sampler(policy, 16), []
    for draw, own in enumerate(rewards):
        prompt, rollouts = tuple(range(5, 9 + 3 * draw)), []
        for sample, reward in enumerate(own):
            [made] = tiny.sample(sampler, [prompt], [10 * draw + sample], max_tokens=3 + 4 * sample, temperature=0.6)
            finish = Finish.MAX_TOKENS if (draw, sample) == (0, 3) else Finish.STOP
            rollouts.append(tiny.rollout(reward, made.tokens, prompt, logprobs=made.logprobs, finish=finish))
        groups.append(tiny.group(rollouts, draw))
    return groups


def learn(policy, objective, groups, budget=None, rate=1e-3, reference=None):
    objective = Objective.parse(objective)
    learner = Learner(policy, OptimizerSettings(max_grad_norm=None), budget, reference)
    updates = objective.updates(objective.credit(groups, DECODING), DECODING, np.random.default_rng(0))
    return learner.learn(updates, rate), learner


def gradient(learner):
    """After one update, Adam's first moment is a tenth of the gradient."""
    moments = learner.optimizer.tensors()
    return 10 * torch.cat([value.flatten() for key, value in moments.items() if key.endswith("exp_avg")])


def count_passes(policy):
    """Fills a list with the views of each pass, and whether it had a gradient."""
    passes, score = [], policy.score
    policy.score = lambda views: passes.append((len(views), torch.is_grad_enabled())) or score(views)
    return passes


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("extras", [{}, {"kl": True, "entropy_bonus": 0.01, "mask_truncated": True}])
def test_micro_batches_do_not_change_the_gradient(model, name, extras):
    results = []
    for budget in (1, 40, 10_000):
        policy = tiny.policy(model())
        reference = policy.copy_weights()
        groups, passes = sampled_groups(tiny.nudge(policy)), count_passes(policy)
        metrics, learner = learn(policy, {"name": name, **extras}, groups, budget, reference=reference)
        results.append((len(passes), metrics["loss"], gradient(learner)))
    (many, *expected), *others = results
    assert many > others[0][0] > others[1][0]
    assert expected[1].norm() > 0
    for _, *actual in others:
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_the_gradient_is_that_of_the_plain_loss_with_flat_rows_in_the_denominator(model):
    policy, plain = (tiny.policy(model(), lora=False, share_prompts=shared) for shared in (True, False))
    groups = sampled_groups(policy)
    _, learner = learn(policy, {"name": "dapo", "length_penalty": False}, groups)

    rollouts = [rollout for group in groups for rollout in group.rollouts]
    rewards = torch.tensor(REWARDS)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    logprobs = [tiny.plain_logprobs(plain.network.module, each.prompt, each.tokens, 0.6) for each in rollouts]
    total = -sum(advantage * row.sum() for advantage, row in zip(advantages.flatten(), logprobs, strict=True))
    (total / sum(map(len, logprobs))).backward()
    expected = torch.cat([weight.grad.flatten() for weight in plain.trained.values()])
    torch.testing.assert_close(gradient(learner), expected, atol=1e-5, rtol=1e-4)


def test_before_any_update_every_ratio_is_one_and_the_kl_zero(tmp_path):
    policy = tiny.nudge(tiny.policy(tiny.save_model(tmp_path, attention_dropout=0.5)))
    metrics, _ = learn(policy, {"name": "gspo", "kl": True}, sampled_groups(policy), reference=policy.copy_weights())
    assert metrics["sampler_gap"] < 1e-5
    assert (metrics["clip_fraction"], metrics["kl"]) == (0, 0)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("grpo", [(8, True)]),
        ({"name": "grpo", "epochs": 3}, [(8, True)] * 3),
        ("mlperf", [(4, False), (7, True)]),
        ({"name": "grpo", "kl": True}, [(12, False), (12, True)]),
    ],
)
def test_only_passes_that_matter_are_made(model, objective, expected):
    policy = tiny.policy(model())
    groups, passes = sampled_groups(policy), count_passes(policy)
    learn(policy, objective, groups, reference=policy.copy_weights())
    assert passes == expected


def test_later_updates_are_measured_against_the_weights_that_sampled(model):
    policy = tiny.policy(model())
    metrics, _ = learn(policy, {"name": "grpo", "epochs": 2, "minibatches": 3}, sampled_groups(policy), rate=0.05)
    assert metrics["sampler_gap"] < 1e-5
    assert metrics["clip_fraction"] > 0.1


def test_an_entropy_bonus_raises_the_entropy_even_without_signal(model):
    policy = tiny.policy(model())
    groups = sampled_groups(policy, [[0, 0]])
    views = [tiny.view(each.prompt, each.tokens, temperature=0.6, entropy=True) for each in groups[0].rollouts]
    before = sum(scores.entropy.sum() for scores in policy.score(views))
    learn(policy, {"name": "grpo", "entropy_bonus": 1}, groups)
    assert sum(scores.entropy.sum() for scores in policy.score(views)) > before


def test_the_stop_token_is_trained_though_it_is_also_the_padding(model):
    policy = tiny.policy(model(), share_prompts=False)
    rollouts = [tiny.rollout(1, (7, tiny.EOS)), tiny.rollout(1, (7, 8, 9, 10, 11, tiny.EOS))]
    alone = torch.cat([tiny.plain_logprobs(policy.network.module, each.prompt, each.tokens, 0.6) for each in rollouts])
    metrics, _ = learn(policy, "sft", [tiny.group([each]) for each in rollouts])
    assert metrics["loss"] == pytest.approx(-alone.mean().item(), rel=1e-5)


@pytest.mark.parametrize("fault", [{"finish": Finish.MAX_TOKENS}, {"logprobs": [-50.0] * 2}, {"trained": [False] * 2}])
def test_an_update_with_nothing_left_is_skipped(model, fault):
    policy = tiny.nudge(tiny.policy(model()))
    before = policy.copy_weights()
    metrics, learner = learn(policy, "mlperf", [tiny.group([tiny.rollout(reward, **fault) for reward in (0, 1)])])
    assert all(np.isfinite(list(metrics.values())))
    assert (metrics["loss"], metrics["empty_updates"]) == (0, 1)
    assert all(map(torch.equal, before, policy.trained.values()))
    assert not learner.optimizer.tensors()


def test_a_gradient_that_is_not_finite_is_counted_and_leaves_no_trace(model):
    policy = tiny.policy(model())
    learner, before, view = Learner(policy, OptimizerSettings(), None), policy.copy_weights(), tiny.view((4,), (5, 6))
    sound = Term([view], lambda scores: Loss(scores[view].logprobs.sum(), 2))
    poisoned = dataclasses.replace(sound, loss=lambda scores: Loss(scores[view].logprobs.sum() * torch.nan, 2))

    assert learner.learn([[sound, poisoned]], 0.1)["nonfinite_updates"] == 1
    assert all(map(torch.equal, before, policy.trained.values()))
    assert learner.learn([[sound]], 0.1)["nonfinite_updates"] == 0


@pytest.mark.parametrize("lora", [False, True])
def test_tiny_updates_add_up_on_a_bfloat16_checkpoint(tmp_path, lora):
    policy = tiny.policy(tiny.save_model(tmp_path, "qwen3_moe", torch.bfloat16), dtype="bfloat16", lora=lora)
    optimizer = Optimizer(policy.trained, OptimizerSettings())
    for weight in policy.trained.values():
        weight.data.fill_(1.0)
    for _ in range(100):
        for weight in policy.trained.values():
            weight.grad = torch.ones_like(weight)
        optimizer.step(1e-6, denominator=1)
    assert all(torch.allclose(1 - weight, torch.tensor(1e-4), rtol=0.05) for weight in policy.trained.values())


def test_gradients_are_divided_and_then_clipped():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = Optimizer({"weight": weight}, OptimizerSettings(max_grad_norm=0.5))
    weight.grad = torch.tensor([30.0, 40.0])
    assert optimizer.step(0.1, denominator=10) == pytest.approx(5)
    assert (10 * optimizer.tensors()["weight/exp_avg"]).tolist() == pytest.approx([0.3, 0.4])


def test_schedules():
    def rates(schedule):
        return [OptimizerSettings(lr=1, warmup_steps=2, schedule=schedule).rate(step, 6) for step in range(1, 7)]

    assert rates("constant") == [0.5, 1, 1, 1, 1, 1]
    assert rates("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=6), max_size=6), st.integers(1, 150))
def test_micro_batches_keep_to_the_budget_and_keep_groups_whole_where_they_fit(lengths, budget):
    views = [tiny.view((draw,) * 10, (0,) * size) for draw, sizes in enumerate(lengths) for size in sizes]
    places = list(pack([[view] for view in views], budget, shares_prompts=True))
    assert sorted(place for batch in places for place in batch) == list(range(len(views)))
    batches = [[views[place] for place in batch] for batch in places]
    for batch in batches:
        tokens = 10 * len({view.prompt for view in batch}) + sum(len(view.tokens) for view in batch)
        assert tokens <= budget or len(batch) == 1
    for draw, sizes in enumerate(lengths):
        if 10 + sum(sizes) <= budget:
            assert sum(any(view.prompt[0] == draw for view in batch) for batch in batches) == 1


def test_a_group_that_must_be_cut_repeats_its_prompt_least_and_pads_little():
    def cut(sizes, shares_prompts):
        items = [[tiny.view((4,) * 10, (0,) * size)] for size in sizes]
        return [[sizes[place] for place in batch] for batch in pack(items, 110, shares_prompts)]

    assert cut([30, 30, 70, 70], shares_prompts=True) == [[30, 70], [30, 70]]
    assert cut([45, 5, 45, 5, 5, 5], shares_prompts=False) == [[45, 45], [5, 5, 5, 5]]
