"""What RL adds to the diffusion quickstart's SFT stage, and what each approximate path costs the trained model.

The control continues SFT from the same checkpoint for as long as RL took. Each cell is kept under runs/, so the same
command resumes, and seeds can be run one at a time. The recipe was tuned on seeds from 10 up.

python benchmarks/diffusion_learning.py [SEED ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import etude

FOLDER = Path("runs/diffusion-learning")
SEEDS = 0, 1, 2
TARGET = 15  # points of held-out problems solved that RL must add, on every seed

# A cache acts only from a block's second pass, and the dual one only if something follows the block.
BLOCK, STEPS = 12, 18
PATHS = {
    "exact": {"steps": STEPS},
    "prefix_cache": {"steps": STEPS, "cache": "prefix"},
    "dual_cache": {"steps": STEPS, "cache": "dual"},
    "threshold": {"steps": False, "threshold": 0.9},
}


def training_seconds(run):
    """Of the steps alone: rollouts, verification and updates."""
    return sum(step["seconds"] for step in run.metrics)


def continue_sft(sft, rl, out):
    """Its steps are counted out beforehand, at the SFT stage's pace, so that its rate can decay as RL's does."""
    steps = round(len(sft.metrics) * training_seconds(rl) / training_seconds(sft))
    changes = {
        "steps": steps,
        "model": {"name": str(sft.path), "lora": False},
        "optimizer": sft.config["optimizer"] | {"schedule": rl.config["optimizer"]["schedule"]},
        "eval": sft.config["eval"] | {"every": steps},
    }
    return etude.train(out=out, quiet=True, **sft.config | changes)


def outcome(run):
    last = run.evals[-1]
    figures = {"solved": 100 * last["pass@1"], "answered": 100 * last["metrics"]["answered"]}
    return figures | {"steps": last["step"], "seconds": training_seconds(run)}


def decode(run, sampling, record):
    """Always a whole evaluation, since a resumed one could not be timed. The time includes loading and verifying."""
    if not record.exists():
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            (row,) = etude.evaluate(run.path, out=out, quiet=True, sampling=sampling, blocks={"size": BLOCK}).rows
            seconds = time.perf_counter() - start
        record.write_text(json.dumps({"solved": 100 * row["pass@1"], "passes": row["passes"], "seconds": seconds}))
    return json.loads(record.read_text())


def study(seed):
    folder = FOLDER / f"seed-{seed}"
    rl = etude.train("quickstart-diffusion", out=folder / "rl", quiet=True, seed=seed)
    sft = etude.Run(rl.path / "stages" / "sft")
    control = continue_sft(sft, rl, folder / "continued-sft")
    cells = {"sft": outcome(sft), "rl": outcome(rl), "continued_sft": outcome(control)}
    for name in ("rl", "continued_sft"):
        cells[name]["gain"] = cells[name]["solved"] - cells["sft"]["solved"]
    return cells | {path: decode(rl, sampling, folder / f"{path}.json") for path, sampling in PATHS.items()}


def spread(values):
    return {"mean": round(fmean(values), 1), "by_seed": [round(value, 1) for value in values]}


def main():
    seeds = list(map(int, sys.argv[1:])) or SEEDS
    studies = list(map(study, seeds))
    results = {
        cell: {name: spread([each[cell][name] for each in studies]) for name in figures}
        for cell, figures in studies[0].items()
    }
    meets_target = min(results["rl"]["gain"]["by_seed"]) >= TARGET
    print(json.dumps({"seeds": seeds, "target": TARGET, "meets_target": meets_target, **results}))


if __name__ == "__main__":
    main()
