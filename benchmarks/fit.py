"""Whether real models fit their GPUs with default settings, and how near `--dry-run`'s estimate is.

    python benchmarks/fit.py [CASE ...]

Each case is planned and loaded as `etude train` does it, on a GPU of fake tensors (fake_gpu.py), as the first of its
processes. It samples a full batch of the longest rows, and makes an update of two of the largest passes. The peak of
the tensors, with the planner's allowance for a GPU's context, is `measured`. Fragmentation is not.
"""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import json
import math
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from fake_gpu import DEVICE, fake_gpus
from fit_models import write_model

from etude.config.overrides import override
from etude.config.recipes import read_recipe
from etude.core.blocks import BlockPlan, Denoising
from etude.core.protocols import Request
from etude.core.records import Draw, Group, Problem, Rollout, Segment, Verdict
from etude.inference import model_runner
from etude.inference.local import local_sampler
from etude.learner.learner import Learner
from etude.models.loading import denoises, has_uniform_noise, load_policy
from etude.models.sharding import Sharding
from etude.training.memory import GIB, GPU_RUNTIME
from etude.training.planning import hardware_for, plan_memory
from etude.training.recipe import Recipe

DEFAULTS = {"task": "gsm8k", "sampling": {"max_tokens": 4096}}


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    gib: float
    processes: int = 1
    recipe: str | None = None
    changes: dict = dataclasses.field(default_factory=dict)
    layers: int | None = None
    """Fewer than the model has, for a quick test."""


CASES = {
    "qwen3-0.6b-lora": Case("Qwen3-0.6B", 8),
    "qwen3-8b-qlora": Case("Qwen3-8B", 24, changes={"model.quantise": True}),
    "qwen3-8b-lora": Case("Qwen3-8B", 80),
    "llada-d1": Case("LLaDA-8B", 80, recipe="llada-d1"),
    "block-r1": Case("LLaDA-8B", 80, recipe="block-r1"),
    "block-r1-llada2": Case("LLaDA2-mini", 80, recipe="block-r1"),
    "qwen3-8b-full": Case("Qwen3-8B", 80, 8, changes={"model.lora": False}),
    "qwen3-30b-lora": Case("Qwen3-30B-A3B", 80, 8),
    "buckets-base": Case("Qwen3-4B", 80, 8, "buckets-base"),
    "mlperf-grpo-256": Case("Qwen3.5-397B-A17B", 130, 256, "mlperf-grpo-256"),
}


def tokens(count, seed):
    return tuple(np.random.default_rng(seed).integers(0, 256, count).tolist())


async def sample(sampler, plan):
    """Takes the sampler to its fullest. Each row's earlier tokens come as its prompt, and one pass prefills."""
    recipe, estimate = plan.recipe, plan.estimate
    rows = math.ceil(recipe.prompts_per_step * recipe.group_size / estimate.hardware.processes) * (1 + recipe.max_lag)
    own, passed = estimate.row - estimate.prompt, asyncio.Event()

    def request(row):
        prompt = tokens(estimate.prompt, row // recipe.group_size)
        if estimate.model.denoises:
            return Request(prompt, recipe.sampling, row, BlockPlan(recipe.blocks.size), watch=lambda _: passed.set())
        decoding = recipe.sampling.model_copy(update={"max_tokens": 1})
        return Request(prompt + tokens(own - 1, rows + row), decoding, row, episode=0 if recipe.max_lag else None)

    await sampler.refresh(0)
    batches = model_runner._prefill_batches
    with patch.object(model_runner, "_prefill_batches", lambda *spans: itertools.islice(batches(*spans), 1, 2)):
        requests = [asyncio.create_task(sampler.sample(request(row))) for row in range(min(rows, recipe.sampler_batch))]
        done, waiting = await asyncio.wait(
            [*requests, asyncio.create_task(passed.wait())], return_when=asyncio.FIRST_COMPLETED
        )
        for task in waiting:
            task.cancel()
        await asyncio.gather(*done)
        await asyncio.gather(*waiting, return_exceptions=True)


def largest_update(plan):
    """The terms of rollouts that fill two passes: with the longest rows and, where it fits, a shorter one."""
    recipe, estimate = plan.recipe, plan.estimate
    own, shared = estimate.row - estimate.prompt, estimate.prompt * estimate.model.shares_prompts
    whole, rest = divmod(estimate.largest_pass - shared, estimate.row - shared)
    lengths = [own] * whole + [rest] * bool(shared and rest and not estimate.model.denoises)

    def rollout(prompt, length, number):
        answer, flags = tokens(length, 1000 + number), [True] * length
        extras = {Denoising: Denoising.given(answer, BlockPlan(recipe.blocks.size))} if estimate.model.denoises else {}
        segment = Segment(prompt, answer, flags, flags, [-1.0] * length, [0] * length, extras=extras)
        return Rollout([segment], segment.finish, "", Verdict.of(True), 0)

    groups = []
    for draw in range(2):
        rollouts = [rollout(tokens(estimate.prompt, draw), length, number) for number, length in enumerate(lengths)]
        groups.append(Group(Draw(draw, 0), Problem("", "", "", {}), rollouts, [1.0] * len(rollouts)))
    random = np.random.default_rng(0)
    return [term for group in groups for term in recipe.objective.terms(group, recipe.sampling, random)]


def measure(case, folder):
    model = {"model.name": write_model(folder, case.model, case.layers), "model.device": DEVICE.type}
    model["model.dtype"] = "bfloat16"  # what `auto` is on a GPU
    table = read_recipe(case.recipe, Recipe) if case.recipe else DEFAULTS
    for key in ("chat_options", "tool_format"):  # which the tokenizer here lacks
        table.get("model", {}).pop(key, None)
    recipe = Recipe.resolve(override(table, {**case.changes, **model}, Recipe))
    recipe = recipe.suited_to(denoises(recipe.model), has_uniform_noise(recipe.model))
    plan = plan_memory(recipe, hardware_for(recipe, case.processes, 8, case.gib))
    recipe, peaks = plan.recipe, {}
    print(plan, file=sys.stderr)
    with fake_gpus(case.processes) as (memory, ranks), contextlib.closing(asyncio.new_event_loop()) as loop:
        sharding = Sharding(recipe.parallel, recipe.model, ranks) if recipe.is_sharded and ranks.size > 1 else None
        policy = load_policy(recipe.model, 0, ranks, sharding)
        plan.apply_to(policy)
        reference = policy.copy_weights() if recipe.objective.needs_reference else None
        learner = Learner(policy, recipe.optimizer, recipe.micro_batch_tokens, reference)
        learner.optimizer.allocate()  # as it is from the second step on
        sampler = None if recipe.servers else local_sampler(policy, recipe.sampler_batch, plan.cache_bytes)
        gc.collect()
        memory.take_peak()  # the stand-ins load in another way
        if sampler:
            loop.run_until_complete(sample(sampler, plan))
            peaks["sampling"] = memory.take_peak()
            if not recipe.max_lag:
                loop.run_until_complete(sampler.release())
                memory.take_peak()
        learner.learn([largest_update(plan)], 1e-6)
        peaks["update"] = memory.take_peak()
    for name, parts in plan.phases().items():
        print(f"  {name}:", {part: round(size / GIB, 2) for part, size in parts.items() if size}, file=sys.stderr)
    measured, estimated = (max(peaks.values()) + GPU_RUNTIME) / GIB, plan.peak / GIB
    figures = {name: (peak + GPU_RUNTIME) / GIB for name, peak in peaks.items()}
    figures |= {"limit": case.gib, "measured": measured, "estimated": estimated, "error": estimated / measured - 1}
    return {name: round(figure, 3) for name, figure in figures.items()}


def main(names):
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(CASES[name], Path(folder))
        print(name, results[name], file=sys.stderr)
    fits = sum(each["measured"] <= each["limit"] for each in results.values())
    worst = max(abs(each["error"]) for each in results.values())
    print(json.dumps({"fits": fits, "tried": len(results), "worst_error": worst, **results}))


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
