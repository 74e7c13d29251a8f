"""Does a small model learn a reasoning-gym task from its reward? The task is spell_backward, on words of three letters.

A model from random weights never writes an answer block, so it first gets SFT, from a careless teacher who mostly
copies the word as it is. Each seed of GRPO starts from that one checkpoint, and sees only questions and rewards.
The settings were tried on seed 10. The same command resumes.

python benchmarks/reasoning_gym_learning.py [--out DIR] [--seeds 0 1 2]
"""

import argparse
import json
import random
import time
from pathlib import Path

import etude

TARGET = 15  # points of held-out pass@1 that GRPO must add, on every seed. It was fixed before any run.
CARELESS = 0.6  # the share of the teacher's answers that are not reversed

WORDS = {"name": "spell_backward", "config": {"min_word_len": 3, "max_word_len": 3}}
TASK = {"name": "reasoning_gym", "dataset": WORDS, "train_size": 1000, "test_size": 200, "template": "{question}"}
MODEL = {"device": "cpu", "dtype": "float32", "lora": False}
SCRATCH = {"scratch": {"causal": "qwen3", "width": 64, "layers": 2, "heads": 4}}
COMMON = {"sampling": {"max_tokens": 24}, "eval": {"every": 10**6}, "checkpoint_every": 10**6, "sampler_batch": 256}
SFT = {"objective": "sft", "steps": 600, "prompts_per_step": 24}
GRPO = {"objective": "grpo", "steps": 60, "prompts_per_step": 12, "group_size": 8, "task": TASK}


def taught_rows():
    chance = random.Random(0)
    rows = (problem.row for problem in etude.Task.parse(TASK).problems("train"))
    return [row | {"answer": row["answer"][::-1]} if chance.random() < CARELESS else row for row in rows]


def train(out, model, optimizer, **settings):
    optimizer = {"betas": [0.9, 0.95], "schedule": "linear"} | optimizer
    return etude.train(out=out, quiet=True, model=MODEL | model, optimizer=optimizer, **COMMON, **settings)


def outcome(sft, folder, seed):
    began = time.process_time()
    before, after = train(folder / f"grpo-{seed}", {"name": str(sft.path)}, {"lr": 5e-4}, seed=seed, **GRPO).evals
    figures = {"sft": round(100 * before["pass@1"], 1), "grpo": round(100 * after["pass@1"], 1)}
    return figures | {"held_out": after["problems"], "cpu_seconds": round(time.process_time() - began)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs/reasoning-gym"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    taught = TASK | {"train": taught_rows(), "test": False}
    sft = train(options.out / "sft", SCRATCH, {"lr": 4e-3, "warmup_steps": 10}, task=taught, **SFT)
    seeds = {seed: outcome(sft, options.out, seed) for seed in options.seeds}
    least = min(own["grpo"] - own["sft"] for own in seeds.values())
    print(json.dumps({"seeds": seeds, "target": TARGET, "meets_target": least >= TARGET}))


if __name__ == "__main__":
    main()
