"""Counts the forward passes that a completion costs under each objective, at the shapes of its recipe for LLaDA.

The models are tiny and random, and never draw a stop token, so every answer fills its canvas: the dearest case.
A group is mixed if its rewards differ, and flat if they are equal. In opsd's flat group no try is correct.

python benchmarks/objective_passes.py [NAME ...]
"""

import asyncio
import json
import sys
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from etude.config.overrides import override
from etude.config.recipes import read_recipe
from etude.core.needs import StepRewards
from etude.core.records import Draw, Group, Verdict
from etude.inference.local import local_sampler
from etude.learner.learner import Learner
from etude.models.loading import load_policy
from etude.models.settings import ModelSettings
from etude.rollout.loading import make_builder
from etude.tasks.task import Task
from etude.training.recipe import Recipe

NAMES = "d1", "wd1", "d2", "gdpo", "espo", "gdsd", "stable-drl", "just-grpo", "mdpo", "opsd"
NAMES += "tracerl", "coupled-grpo", "bgpo"
MODELS = {
    "bidirectional": ({}, {}),
    "block_causal": ({"block_size": 4}, {"blocks.size": 4, "sampling.sampler": "sdar"}),
}
PROMPT = "Fills 16 places"  # with the end of its turn: whole blocks


def reward(completion, row):
    return 1 + zlib.crc32(completion.encode()) / 2**32


def flattened(rollout):
    steps = StepRewards((0.0,) * rollout.passes)
    [segment] = rollout.segments
    extras = {kind: steps if kind is StepRewards else value for kind, value in segment.extras.items()}
    return replace(rollout, segments=[replace(segment, extras=extras)], verdict=Verdict.of(False))


def counted(policy, recipe, group):
    """The rows that the learner sends through the model, and the positions at which it reads the head."""
    counts, score = Counter(fixed=0, backward=0, positions=0), type(policy).score

    def counting(views):
        counts["backward" if torch.is_grad_enabled() else "fixed"] += len(views)
        counts["positions"] += sum(len(view.positions) for view in views)
        return score(policy, views)

    policy.score, objective = counting, recipe.objective
    updates = objective.updates(objective.credit([group], recipe.sampling), recipe.sampling, np.random.default_rng(0))
    Learner(policy, recipe.optimizer, 2048, policy.copy_weights()).learn(updates, rate=0)
    return {key: count / len(group.rollouts) for key, count in counts.items()}


def passes(policy, name, changes):
    recipe = Recipe.resolve(override(read_recipe(f"llada-{name}"), changes | {"sampling.suppress_stop": "forbid"}))
    task = Task.parse({"name": "custom", "train": [{"prompt": PROMPT}], "verifier": reward, "holdout": 0})
    [problem] = task.problems("train")
    sampler = local_sampler(policy, recipe.sampler_batch)
    builder = make_builder(policy, sampler, recipe.sampling, recipe.blocks, seed=0)
    needs = replace(recipe.objective.needs, backsliding=False)  # which no answer here would pass
    rollouts = asyncio.run(builder.attempt(task, problem, recipe.sampling, (0, 1), 0, needs))
    groups = {"mixed": rollouts, "flat": list(map(flattened, rollouts))}
    counts = {kind: counted(policy, recipe, Group(Draw(0, 0), problem, own)) for kind, own in groups.items()}
    return {"sampling": max(rollout.passes for rollout in rollouts), **counts}


def main():
    results = {}
    for kind, (shape, changes) in MODELS.items():
        scratch = {"width": 8, "layers": 1, "heads": 1, **shape}
        policy = load_policy(ModelSettings.parse({"scratch": scratch, "device": "cpu", "dtype": "float32"}))
        results[kind] = {name: passes(policy, name, changes) for name in sys.argv[1:] or NAMES}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
