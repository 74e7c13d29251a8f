"""What RL adds to the SFT stage of examples/diffusion_agent.toml, beside SFT continued for as long as RL took.

That control keeps the careless worked episodes. Another gets 100 steps of right ones. Each cell is kept, so the same
command resumes. The recipe was tried on seed 10.

python benchmarks/diffusion_agent.py [--out DIR] [--seeds 0 1 2]
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

import etude
from etude.config.overrides import override
from etude.config.recipes import read_recipe
from etude.runs.run import RunFolder
from etude.training.recipe import Recipe, stage_tables

RECIPE = Path(__file__).absolute().parents[1] / "examples/diffusion_agent.toml"
TARGET = 40  # points of held-out problems solved that RL must add, on every seed


def train(out, settings):
    """The run's figures. Its CPU time includes loading and evaluation."""
    if not (record := out / "study.json").exists():
        start = time.process_time()
        last = etude.train(out=out, quiet=True, **settings).evals[-1]
        seconds, attempts = time.process_time() - start, list(RunFolder(out).eval_attempts(last["step"]))
        figures = {"solved": 100 * last["pass@1"], "copied": 100 * fmean(map(repeats_result, attempts))}
        record.write_text(json.dumps(figures | {"steps": last["step"], "seconds": seconds}))
    return json.loads(record.read_text())


def repeats_result(attempt):
    """Whether the answer is what the tool gave, from whichever box."""
    messages = attempt["transcript"]
    return len(messages) > 2 and messages[1]["content"] == messages[2]["content"]


def study(seed, folder):
    """The recipe's stages are run one by one, so that each has its own CPU time on a shared machine."""
    recipe = read_recipe(RECIPE) | {"seed": seed}
    supervised, recipe = stage_tables(recipe, Recipe)["sft"], recipe | {"stages": False}
    start = {"model.name": str(folder / "sft"), "model.scratch": False, "model.lora": False}
    sft, rl = train(folder / "sft", supervised), train(folder / "rl", override(recipe, start))
    steps = round(sft["steps"] * rl["seconds"] / sft["seconds"])
    continued = override(supervised, start | {"steps": steps, "eval.every": steps})
    return {
        "sft": sft,
        "rl": rl | {"gain": rl["solved"] - sft["solved"]},
        "continued_sft": train(folder / "continued", continued),
        "right_sft": train(folder / "right", override(continued, {"task.careless": False, "steps": 100})),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion-agent"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    studies = [study(seed, options.out.absolute() / f"seed-{seed}") for seed in options.seeds]
    results = {
        cell: {name: [round(each[cell][name], 1) for each in studies] for name in figures}
        for cell, figures in studies[0].items()
    }
    meets_target = min(results["rl"]["gain"]) >= TARGET
    print(json.dumps({"seeds": options.seeds, "target": TARGET, "meets_target": meets_target, **results}))


if __name__ == "__main__":
    main()
