"""The quickstart through a vLLM that etude starts, or against `etude serve` in another process. The run resumes.

    .venv/bin/python benchmarks/serving.py [KEY=VALUE ...] [--vllm PROGRAM | --etude-serve] [--seeds 0 1 2] [--out DIR]

The target, fixed beforehand, is the quickstart's own: 25 points gained. Add max_lag=1 to sample while it learns.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import mean

import etude
from etude.config.recipes import parse_overrides, read_recipe

TARGET_GAIN = 0.25


@contextmanager
def etude_serve(out: Path) -> Iterator[dict]:
    model = read_recipe("quickstart")["model"]["name"]
    command = [sys.executable, "-m", "etude", "serve", model, "--run", str(out), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield {"addresses": server.stdout.readline().strip()}
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    server = parser.add_mutually_exclusive_group()
    server.add_argument("--vllm", default="vllm", metavar="PROGRAM")
    server.add_argument("--etude-serve", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/serving-study"))
    arguments = parser.parse_args()
    settings, runs = parse_overrides(arguments.overrides), []
    for seed in arguments.seeds:
        out = arguments.out / f"seed-{seed}"
        with etude_serve(out) if arguments.etude_serve else nullcontext({"vllm.program": arguments.vllm}) as servers:
            table = {f"servers.{key}": value for key, value in servers.items()}
            runs.append(etude.train("quickstart", seed=seed, out=out, **table | settings))
    gain = mean(run.evals[-1]["pass@1"] - run.evals[0]["pass@1"] for run in runs)
    result = {
        "server": "etude serve" if arguments.etude_serve else "vLLM",
        "settings": settings,
        "seeds": arguments.seeds,
        "accuracy_by_step": [{record["step"]: record["pass@1"] for record in run.evals} for run in runs],
        "sampler_gap": [mean(own["sampler_gap"] for own in run.metrics if "sampler_gap" in own) for run in runs],
        "gain": gain,
        "meets_target": gain >= TARGET_GAIN,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
