"""The quickstart against `etude serve` in another process, with `max_lag=1`. The run resumes.

    .venv/bin/python benchmarks/serving.py [KEY=VALUE ...] [--seeds 0 1 2] [--out runs/serving-study]

The target, fixed beforehand, is the quickstart's own (25 points gained), and a final accuracy no more
than 5 points under the mean that benchmarks/quickstart.py gives in one process.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import etude
from etude.config.recipes import parse_overrides, read_recipe


def train_against_a_server(seed: int, out: Path, settings: dict) -> etude.Run:
    model = read_recipe("quickstart")["model"]["name"]
    command = [sys.executable, "-m", "etude", "serve", model, "--run", str(out), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            servers = {"addresses": server.stdout.readline().strip()}
            return etude.train("quickstart", seed=seed, out=out, servers=servers, **settings)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/serving-study"))
    arguments = parser.parse_args()
    settings = {"max_lag": 1, **parse_overrides(arguments.overrides)}
    runs = [train_against_a_server(seed, arguments.out / f"seed-{seed}", settings) for seed in arguments.seeds]
    result = {
        "settings": settings,
        "seeds": arguments.seeds,
        "accuracy_by_step": [{record["step"]: record["pass@1"] for record in run.evals} for run in runs],
        "pass_rate_in_last_ten_steps": [mean(record["pass_rate"] for record in run.metrics[-10:]) for run in runs],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
