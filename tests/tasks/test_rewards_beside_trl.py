"""The same functions on the same completions, in etude and in TRL's own trainer."""

import asyncio
import math

import datasets
import pytest
import trl
from trl import rewards

import etude
from etude.core.environment import EpisodeResult
from etude.core.records import Verdict
from etude.runs.run import RunFolder
from etude.tasks.named.custom import Custom


def by_trl(model, folder, functions, row, texts, tokens, step=0):
    """Each function's reward for each completion. NaN where it gives none."""
    settings = trl.GRPOConfig(str(folder), use_cpu=True, bf16=False, report_to=[], max_steps=2)
    trainer = trl.GRPOTrainer(model, functions, settings, datasets.Dataset.from_list([row]))
    trainer.state.global_step, trainer.state.max_steps, trainer.environments = step, 2, None
    is_chat = not isinstance(row["prompt"], str)
    completions = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    table = trainer._calculate_rewards([row] * len(texts), [row["prompt"]] * len(texts), completions, tokens)
    return [dict(zip(trainer.reward_func_names, own, strict=True)) for own in table.tolist()]


def assert_same(named, total, expected, weights):
    assert named == pytest.approx({name: value for name, value in expected.items() if not math.isnan(value)}, abs=1e-6)
    terms = [weight * value for weight, value in zip(weights, expected.values(), strict=True)]
    assert total == pytest.approx(sum(term for term in terms if not math.isnan(term)), abs=1e-5)


def test_the_rewards_that_trl_ships(model, tmp_path):
    row = {"prompt": [{"role": "user", "content": "Half of 7?"}], "solution": r"\frac{7}{2}"}
    texts = [
        r"<think>7/2</think> $\boxed{3.5}$",
        r"$\boxed{\frac{14}{4}}$",
        r"<think>\boxed{3.5}</think> \boxed{3}",
        "",
    ]
    tokens = [[5, 6, 7, 5, 6, 7], [5], [8] * 9, [1]]
    functions = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(max_len=10),
        rewards.get_repetition_penalty_reward(),
        rewards.get_soft_overlong_punishment(10, 5),
    ]
    weights = [2, 1, 0.5, 1, 1, 0.25]
    task = Custom(train=[row], verifier=functions, reward_weights=weights)
    results = [EpisodeResult(text, tuple(ids), Verdict.of(False)) for text, ids in zip(texts, tokens, strict=True)]
    verdicts = asyncio.run(task.judge_group(task.problems("train")[0], results))
    assert [verdict.rewards["accuracy_reward"] for verdict in verdicts[:2]] == [1, 1]
    for verdict, expected in zip(verdicts, by_trl(model(), tmp_path, functions, row, texts, tokens), strict=True):
        assert_same(verdict.rewards, verdict.score, expected, weights)


def above_the_group(completions, letter, **columns):
    counts = [completion.count(own) for completion, own in zip(completions, letter, strict=True)]
    return [count - sum(counts) / len(counts) for count in counts]


def annealed(completion_ids, trainer_state, **columns):
    return [ids[0] * trainer_state.global_step / trainer_state.max_steps for ids in completion_ids]


async def only_some(prompts, completion_ids, **columns):
    return [len(prompt) if ids[0] % 2 else None for prompt, ids in zip(prompts, completion_ids, strict=True)]


def test_a_run_pays_what_trl_would(model, tmp_path):
    row, functions, weights = {"prompt": "say", "letter": "a"}, [above_the_group, annealed, only_some], [3, 0.5, -1]
    run = etude.train(
        model={"name": model(), "device": "cpu", "dtype": "float32"},
        task={"name": "custom", "train": [row], "verifier": functions, "reward_weights": weights},
        steps=2,
        prompts_per_step=1,
        sampling={"max_tokens": 32},
        out=tmp_path / "run",
        quiet=True,
    )
    attempts = list(RunFolder(run.path).rollouts(2))
    texts, tokens = ([attempt[key] for attempt in attempts] for key in ("completion", "tokens"))
    assert all(any(attempt["rewards"].get(function.__name__) for attempt in attempts) for function in functions)
    for attempt, expected in zip(attempts, by_trl(model(), tmp_path, functions, row, texts, tokens, 1), strict=True):
        assert_same(attempt["rewards"], attempt["reward"], expected, weights)
