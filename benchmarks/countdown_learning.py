"""The case that RL is for: a verifier, many problems and few worked examples, on a small Countdown.

From one warm start, three arms get about the same processor time: RL, more SFT on the few examples, and rounds of SFT
on the model's own right answers. Each arm's rate is chosen on another seed and other problems. Each cell's result is
kept, so the same command resumes.

python benchmarks/countdown_learning.py [--out DIR]
"""

import argparse
import functools
import itertools
import json
import random
import shutil
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import etude
from etude.config.overrides import override
from etude.config.recipes import read_recipe
from etude.core.randomness import derive_seed
from etude.verifiers.puzzles import evaluate, solves_countdown

SEEDS, TUNING_SEED = (0, 1, 2), 10
TARGET = 5  # points of held-out problems solved by which RL must beat the better baseline, in the mean over seeds
EXAMPLES = 64
RATES = {"rl": (2e-4, 6e-4, 2e-3), "more_sft": (3e-5, 3e-4, 3e-3), "own_answers": (3e-4, 1e-3, 3e-3)}
LOWER_RATE = 6e-4  # for RL, tried after the result was seen, so it does not count towards the target
# Counted out beforehand to take equal processor time, sampling and verifying included.
RL_STEPS, SFT_STEPS = 160, 500
ROUNDS, SAMPLES, ROUND_STEPS = 2, 2, 150

COMMON = {
    "eval": False,
    "checkpoint_every": 100_000,
    "sampler_batch": 512,
    "model": {"lora": False, "dtype": "float32"},
    "sampling": {"max_tokens": 6, "steps": 2},
    "blocks": {"name": "fixed", "size": 6},
    "optimizer": {"betas": [0.9, 0.95], "schedule": "linear"},
}
QUICKSTART = read_recipe("quickstart-diffusion")
SFT = {"prompts_per_step": 32, "objective": QUICKSTART["stages"]["sft"]["objective"]}
RL = {"prompts_per_step": 16, "group_size": 4, "objective": QUICKSTART["objective"]}
WARM_START = {"steps": 150, "model.scratch": {"width": 64, "layers": 2, "heads": 4}, "optimizer.warmup_steps": 10}


class SmallCountdown(etude.DatasetTask):
    """`314=08` is answered by `3-1+4`, or any other expression that Countdown's rule accepts."""

    def question(self, row):
        return "{}{}{}={:02d}".format(*row["nums"], row["target"])

    def solution(self, row):
        return row.get("solution")

    def grade(self, completion, row):
        return etude.Verdict.of(solves_countdown(f"<answer>{completion}</answer>", row["nums"], row["target"]))


@functools.cache
def problems():
    """Three digits, and each target that + and - make of them in that order. A set of digits is in one split only."""
    splits = defaultdict(dict)
    for numbers in itertools.product(range(1, 10), repeat=3):
        split = {0: "test", 1: "tuning"}.get(derive_seed(0, "countdown study", *sorted(numbers)) % 5, "train")
        for signs in itertools.product("+-", repeat=2):
            solution = "{0}{3}{1}{4}{2}".format(*numbers, *signs)
            if (target := int(evaluate(solution))) > 0:
                splits[split][numbers, target] = {"nums": numbers, "target": target, "solution": solution}
    return {split: list(rows.values()) for split, rows in splits.items()}


def unsolved(split):
    return [{"nums": row["nums"], "target": row["target"]} for row in problems()[split]]


def examples(seed):
    return random.Random(seed).sample(problems()["train"], EXAMPLES)


def train(rows, settings, out, seed, rate):
    table = override(COMMON, {**settings, "seed": seed, "optimizer.lr": rate})
    return str(etude.train(out=out, quiet=True, task=SmallCountdown(train=rows), **table).path)


def attempt(model, split, out, **settings):
    task, same = SmallCountdown(test=unsolved(split)), {"sampler_batch": 512, "model": {"dtype": "float32"}}
    return task, etude.evaluate(model, out=out, quiet=True, task=task, **same, **settings)


# Each arm trains from `start`, and returns its model.


def warm_start(start, out, seed, rate):
    return train(examples(seed), SFT | WARM_START, out / "run", seed, rate)


def rl(start, out, seed, rate):
    return train(unsolved("train"), RL | {"model.name": start, "steps": RL_STEPS}, out / "run", seed, rate)


def more_sft(start, out, seed, rate):
    return train(examples(seed), SFT | {"model.name": start, "steps": SFT_STEPS}, out / "run", seed, rate)


def own_answers(start, out, seed, rate):
    """Each round adds to the examples a right answer for every training problem that has had one so far."""
    found, model = {}, start
    for number in range(ROUNDS):
        task, results = attempt(model, "train", out / f"samples-{number}", samples=SAMPLES, seed=seed * ROUNDS + number)
        rows = {problem.id: problem.row for problem in task.problems("test")}
        for each in results.attempts():
            if each["correct"]:
                found[each["problem"]] = {**rows[each["problem"]], "solution": each["completion"]}
        settings = SFT | {"model.name": model, "steps": ROUND_STEPS}
        model = train([*examples(seed), *map(found.get, sorted(found))], settings, out / f"run-{number}", seed, rate)
    return model


def cell(folder, arm, seed, rate, start=None):
    """One that was cut short begins again, since a resumed one could not be timed."""
    out = folder / f"{arm.__name__}-seed-{seed}-rate-{rate}"
    if not (record := out / "result.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        began = time.process_time()
        model = arm(start, out, seed, rate)
        seconds = time.process_time() - began
        _, results = attempt(model, "tuning" if seed == TUNING_SEED else "test", out / "evaluation")
        record.write_text(json.dumps({"model": model, "solved": 100 * results.rows[0]["pass@1"], "seconds": seconds}))
    return json.loads(record.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/countdown-learning"))
    folder, arms = parser.parse_args().out, (rl, own_answers, more_sft)

    start = cell(folder, warm_start, TUNING_SEED, 3e-3)["model"]
    tuning = {
        arm.__name__: {rate: cell(folder, arm, TUNING_SEED, rate, start)["solved"] for rate in RATES[arm.__name__]}
        for arm in arms
    }
    rates = {name: max(solved, key=solved.get) for name, solved in tuning.items()}
    cells = defaultdict(list)
    for seed in SEEDS:
        cells["warm_start"].append(warm := cell(folder, warm_start, seed, 3e-3))
        for arm in arms:
            cells[arm.__name__].append(cell(folder, arm, seed, rates[arm.__name__], warm["model"]))
        cells["rl_lower_rate"].append(cell(folder, rl, seed, LOWER_RATE, warm["model"]))

    results = {
        name: {key: [round(each[key], 1) for each in own] for key in ("solved", "seconds")}
        | {"mean": round(fmean(each["solved"] for each in own), 1)}
        for name, own in cells.items()
    }
    lead = results["rl"]["mean"] - max(results[name]["mean"] for name in ("own_answers", "more_sft"))
    sizes = {split: len(rows) for split, rows in problems().items()}
    summary = {"problems": sizes, "tuning": tuning, "rates": rates, "target": TARGET, "meets_target": lead >= TARGET}
    print(json.dumps(summary | results))


if __name__ == "__main__":
    main()
