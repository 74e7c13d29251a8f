"""Does a student approach its teacher faster by on-policy distillation than by GRPO?

The task is four running sums. Both models are autoregressive and start from random weights. SFT takes the teacher to
98% of the search problems, and stops the student, of another seed, once it passes 20%. GRPO is paid per right sum.

The rule, fixed beforehand: every method gets 60 steps of 8 prompts x 8 rollouts, and is evaluated after every 30. Its
score is the mean of those two pass rates. Its rate is the best by that score on a seed and 200 problems kept for the
search, which widens while the best is at an end. Distillation is faster if it scores higher on each of three seeds, on
300 other problems. SFT, continued on 64 worked solutions a step, is shown beside them. The same command resumes.

python benchmarks/distillation.py [--out FOLDER]
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean

import etude

RATES, SEARCH_SEED, SEEDS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2), 10, (0, 1, 2)
FIRST_TRIED, STEPS = range(2, 5), 60
SPLITS = {"search": slice(20), "test": slice(20, 50), "train": slice(50, None)}  # of 256 lists of addends
MODEL = {"device": "cpu", "dtype": "float32", "lora": False}
COMMON = {
    "sampling.max_tokens": 8,
    "optimizer.betas": [0.9, 0.95],
    "eval.problems": False,
    "checkpoint_every": 10**6,
    "micro_batch_tokens": 8192,
    "sampler_batch": 512,
    "quiet": True,
}


def share_right(completion, row):
    given, sums = completion.split("|"), row["solution"].split("|")
    return sum(map(str.__eq__, given, sums)) / max(len(given), len(sums))


def rows_of(split):
    """`8>1>3>2>0` is answered by `9|2|4|4`. A list of addends is in one split, after each of the ten first digits."""
    lists = random.Random(0).sample(list(itertools.product(range(4), repeat=4)), 256)
    for addends, first in itertools.product(lists[SPLITS[split]], range(10)):
        solution = "|".join(str(total % 10) for total in itertools.accumulate(addends, initial=first))[2:]
        yield {"prompt": ">".join(map(str, (first, *addends))), "solution": solution}


class Study:
    def __init__(self, folder):
        self.folder = folder.absolute()
        (self.folder / "cells").mkdir(parents=True, exist_ok=True)
        self.rows = {split: list(rows_of(split)) for split in SPLITS}

    def train(self, out, split, rate, **settings):
        task = {"rows": self.rows["train"], "test_rows": self.rows[split], "reward": share_right}
        return etude.train(out=out, **task | COMMON | settings | {"optimizer.lr": rate})

    def pretrain(self, name, seed, target, every):
        model = MODEL | {"scratch": {"causal": "qwen3", "width": 64, "layers": 2}}
        settings = {"objective": "sft", "prompts_per_step": 32, "optimizer.warmup_steps": 20, "steps": 2000}
        settings |= {"model": model, "eval.target": target, "eval.first": 50, "eval.every": every, "seed": seed}
        return self.cell(name, lambda _: self.train(self.folder / name, "search", 3e-3, **settings))

    def on_test(self, name):
        """The evaluation before a run's first step."""
        settings = {"model": MODEL | {"name": str(self.folder / name)}, "objective": "sft", "steps": 1}
        return self.cell(f"{name}-test", lambda out: self.train(out, "test", 1e-4, **settings))["curve"][0]

    def cell(self, name, train):
        record = self.folder / "cells" / f"{name}.json"
        if not record.exists():
            started = time.process_time()
            with tempfile.TemporaryDirectory() as out:
                run = train(out)
                curve = [round(100 * each["pass@1"], 1) for each in run.evals]
                figures = {"curve": curve, "score": fmean(curve), "steps": len(run.metrics)}
            record.write_text(json.dumps(figures | {"seconds": round(time.process_time() - started, 1)}))
            print(name, record.read_text(), flush=True)
        return json.loads(record.read_text())

    def method(self, name, **settings):
        settings |= {"model": MODEL | {"name": str(self.folder / "student")}, "steps": STEPS}
        settings |= {"eval.first": STEPS // 2, "eval.every": STEPS // 2}
        settings |= {"optimizer.warmup_steps": 5, "optimizer.schedule": "linear"}

        def cell(split, place, seed):
            rate = RATES[place]
            return self.cell(
                f"{name}-{split}-{rate}-{seed}", lambda out: self.train(out, split, rate, seed=seed, **settings)
            )

        search, untried = {}, set(FIRST_TRIED)
        while untried:
            search |= {place: cell("search", place, SEARCH_SEED)["score"] for place in sorted(untried)}
            best = max(search, key=search.get)
            untried = {best - 1, best + 1}.intersection(range(len(RATES))) - search.keys()
        cells = [cell("test", best, seed) for seed in SEEDS]
        return {
            "rate": RATES[best],
            "search": {RATES[place]: round(score, 1) for place, score in sorted(search.items())},
            "scores": [each["score"] for each in cells],
            "curve": [round(fmean(own), 1) for own in zip(*(each["curve"] for each in cells), strict=True)],
            "seconds": round(fmean(each["seconds"] for each in cells), 1),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/distillation"))
    study = Study(parser.parse_args().out)
    results = {
        "teacher_steps": study.pretrain("teacher", seed=20, target=0.98, every=50)["steps"],
        "student_steps": study.pretrain("student", seed=21, target=0.2, every=5)["steps"],
        "teacher": study.on_test("teacher"),
        "student": study.on_test("student"),
        "distil": study.method("distil", objective={"name": "distil", "teacher": str(study.folder / "teacher")}),
        "grpo": study.method("grpo", objective="grpo"),
        "sft": study.method("sft", objective="sft", prompts_per_step=64),
    }
    pairs = zip(results["distil"]["scores"], results["grpo"]["scores"], strict=True)
    print(json.dumps(results | {"distillation_is_faster": all(taught > rewarded for taught, rewarded in pairs)}))


if __name__ == "__main__":
    main()
