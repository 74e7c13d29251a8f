"""What a GPU does with etude, in a few minutes and with no download: speed, learning, and memory against the plan.

    python benchmarks/gpu.py [DEVICE]

A small model learns a task from random weights, to a target. Then Qwen3-0.6B, with random weights and rewards, trains
for two steps as an adapter and whole. Last come training passes at two lengths, so that the growth of their memory
shows. On a CPU, tiny sizes only show that the script works. It exits with 1 if the target is missed.
"""

import gc
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from fit_models import write_model
from transformers import AutoConfig, AutoModelForCausalLM

import etude
from etude.core.errors import EtudeError
from etude.core.views import MASK, View
from etude.models.hardware import choose_device
from etude.models.loading import load_policy
from etude.models.settings import ModelSettings
from etude.training.memory import GIB, GPU_RUNTIME, PROMPT_TOKENS
from etude.training.planning import hardware_for, plan_memory
from etude.training.recipe import Recipe

SIZES = {
    "cuda": {
        "layers": None,
        "group": 8,
        "answer": 1024,
        "long": 65_536,
        "model": {"width": 1024, "layers": 8, "heads": 8},
    },
    "cpu": {"layers": 1, "group": 2, "answer": 2, "long": 256, "model": {"width": 32, "layers": 2, "heads": 2}},
}
LETTERS, LENGTH, TARGET = "abcd", 4, 0.9


def repeats(completion, row):
    return completion[:LENGTH].count(row["prompt"][-1]) / LENGTH


def learning(device, folder):
    """GRPO teaches a new model to write the last letter of its prompt four times."""
    rows = [{"prompt": f"{number:03d} {letter}"} for number in range(100, 300) for letter in LETTERS]
    scratch, started = {"causal": "qwen3", "width": 64, "layers": 2, "heads": 2}, time.perf_counter()
    run = etude.train(
        model={"scratch": scratch, "device": str(device), "chat": False},
        rows=rows[:600],
        test_rows=rows[600:],
        reward=repeats,
        steps=100,
        group_size=32,
        sampler_batch=256,
        sampling={"max_tokens": LENGTH},
        optimizer={"lr": 3e-3},
        eval={"every": 5, "target": TARGET},
        out=folder / "learning",
        quiet=True,
    )
    accuracy = [each["pass@1"] for each in run.evals]
    seconds = round(time.perf_counter() - started, 1)
    return {"before": accuracy[0], "after": accuracy[-1], "steps": len(run.metrics), "seconds": seconds}


def save_qwen(folder, layers):
    config = AutoConfig.from_pretrained(write_model(folder, "Qwen3-0.6B", layers))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def noise(completion, row):
    return random.random()


def whole_step(device, name, lora, out):
    """The second step's speed, and the run's peak memory beside the plan's. Random weights seldom stop early."""
    size, rows = SIZES[device.type], [{"prompt": f"{number} " + "x" * (PROMPT_TOKENS - 2)} for number in range(8)]
    settings = {
        "model": {"name": name, "device": str(device), "lora": lora},
        "sampling": {"max_tokens": size["answer"]},
    }
    settings |= {"prompts_per_step": size["group"], "group_size": size["group"], "steps": 2, "eval": False}
    recipe = Recipe.resolve({**settings, "task": "arithmetic"})
    _reset_peak(device)
    planned = plan_memory(recipe, hardware_for(recipe, 1, 1)).peak
    step = etude.train(rows=rows, test_rows=False, reward=noise, out=out, quiet=True, **settings).metrics[-1]
    figures = {
        "sampled_per_second": step["tokens"] / step["rollout_seconds"],
        "trained_per_second": step["tokens"] / (step["seconds"] - step["rollout_seconds"]),
        "sampler_gap": step["sampler_gap"],
        "planned_gib": planned / GIB,
    }
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        outside = total - free - torch.cuda.memory_reserved(device)  # the context, and any other process
        figures["measured_gib"] = (torch.cuda.max_memory_allocated(device) + outside) / GIB
        figures["reserved_gib"] = (torch.cuda.max_memory_reserved(device) + outside) / GIB
        figures |= {"runtime_gib": outside / GIB, "planned_runtime_gib": GPU_RUNTIME / GIB}
    return {key: round(figure, 3) for key, figure in figures.items()}


def _reset_peak(device):
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def tokens(count, seed):
    return tuple(np.random.default_rng(seed).integers(0, 256, count).tolist())


def training_pass(policy, length, denoises):
    """Two completions of one prompt, each the last quarter of its row. The second of two passes is timed."""
    prompt, views, device = tokens(length * 3 // 4, 0), [], policy.device
    for answer in (tokens(length // 4, 1), tokens(length // 4, 2)):
        if denoises:
            noised = tuple(token if place % 2 else MASK for place, token in enumerate(answer))
            views.append(View(prompt, noised, tuple(range(0, len(answer), 2)), answer[::2], clean=answer))
        else:
            views.append(View(prompt, answer, tuple(range(len(answer))), answer))
    for _ in range(2):
        _reset_peak(device)
        started = time.perf_counter()
        sum(each.logprobs.sum() for each in policy.score(views)).backward()
        next(iter(policy.trained.values())).grad.sum().item()  # which waits for the device
    peak = round(torch.cuda.max_memory_allocated(device) / GIB, 2) if device.type == "cuda" else None
    return {"seconds": round(time.perf_counter() - started, 3), "peak_gib": peak}


def measurements(device, folder):
    size = SIZES[device.type]
    yield "learning", learning(device, folder)
    qwen = save_qwen(folder / "qwen", size["layers"])
    for name, lora in (("lora", True), ("all-weights", False)):
        yield f"qwen3-0.6b/{name}", whole_step(device, qwen, lora, folder / name)
    for name, kind in (("shared-prompt", {"causal": "qwen3"}), ("block-causal", {"block_size": 32})):
        scratch = {**size["model"], "context": size["long"], **kind}
        policy = load_policy(ModelSettings(scratch=scratch, device=str(device), activation_checkpointing=True))
        for length in (size["long"] // 2, size["long"]):
            yield f"training/{name}/{length}", training_pass(policy, length, "block_size" in kind)


def main(device):
    results = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
    results["torch"] = torch.__version__
    with tempfile.TemporaryDirectory() as folder:
        for name, figures in measurements(device, Path(folder)):
            print(name, figures, file=sys.stderr)
            results[name] = figures
    print(json.dumps(results))
    return results["learning"]["after"] < TARGET


if __name__ == "__main__":
    try:
        sys.exit(main(choose_device(sys.argv[1] if sys.argv[1:] else "cuda")))
    except EtudeError as error:
        sys.exit(str(error))
