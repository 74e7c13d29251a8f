"""The quickstart's learning, over three seeds. Each seed is a run under runs/, so the study resumes.

    .venv/bin/python benchmarks/quickstart.py

The target, fixed beforehand, for every seed: 25 points gained on at least 200 distinct held-out problems, with at most
25% of the first answers cut off and 5% of the last, and no warning in the report.
"""

import json
from pathlib import Path

import etude
from etude.report.diagnosis import Diagnosis
from etude.runs.run import RunFolder

SEEDS = (0, 1, 2)
FOLDER = Path("runs/quickstart-study")


def measure(seed: int) -> dict:
    run = etude.train("quickstart", seed=seed, out=FOLDER / f"seed-{seed}")
    first, last = run.evals[0], run.evals[-1]
    before, after = (list(RunFolder(run.path).eval_attempts(record["step"])) for record in (first, last))
    # Where the untrained model ended its answer, a gain cannot come from learning to keep within the limit.
    ended = {attempt["problem"] for attempt in before if attempt["finish"] == "stop"}
    figures = {
        "distinct_problems": len({attempt["prompt"] for attempt in after}),
        "solved": [first["pass@1"], last["pass@1"]],
        "solved_of_those_that_ended_before": [
            sum(attempt["correct"] for attempt in attempts if attempt["problem"] in ended) / len(ended)
            for attempts in (before, after)
        ],
        "cut_off": [first["truncated"], last["truncated"]],
        "warnings": list(Diagnosis.of(run.metrics, len(run.metrics)).faults),
        "training_seconds": sum(step["seconds"] for step in run.metrics),
    }
    is_fair = figures["distinct_problems"] >= 200 and first["truncated"] <= 0.25 and last["truncated"] <= 0.05
    return figures | {"met": is_fair and last["pass@1"] - first["pass@1"] >= 0.25 and not figures["warnings"]}


if __name__ == "__main__":
    print(json.dumps({seed: measure(seed) for seed in SEEDS}))
