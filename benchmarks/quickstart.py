"""The quickstart's learning, over three seeds. Each seed is a run under runs/, so the study resumes.

    .venv/bin/python benchmarks/quickstart.py

The target, fixed beforehand: 30 points gained and 80% reached, on every seed. Part of the gain is learning to answer
within the token limit, so the untrained model is also given four times that limit.
"""

import json
from pathlib import Path

import etude

SEEDS = (0, 1, 2)
FOLDER = Path("runs/quickstart-study")


def main() -> None:
    runs = [etude.train("quickstart", seed=seed, out=FOLDER / f"seed-{seed}") for seed in SEEDS]
    config = runs[0].config
    [patient] = etude.evaluate(
        config["model"]["name"],
        task=config["task"]["name"],
        sampling={"max_tokens": 4 * config["sampling"]["max_tokens"]},
        out=FOLDER / "untrained",
    ).rows
    before, after = ([run.evals[end]["pass@1"] for run in runs] for end in (0, -1))
    result = {
        "before": before,
        "after": after,
        "truncated_after": [run.evals[-1]["truncated"] for run in runs],
        "untrained_with_four_times_the_tokens": patient["pass@1"],
        "met": all(last >= max(0.8, first + 0.3) for first, last in zip(before, after, strict=True)),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
