"""Throughput of asynchronous training beside synchronous, when tools are slow and uneven.

    .venv/bin/python benchmarks/asynchrony.py

Each episode is four turns of a small model, and waits for its tools for a time that is log-normal with sigma 1. The
median of that time is set from a trial run so that a synchronous step spends three times as long on rollouts as on
training. Every mode gets the same episodes' latencies, and is timed from the first step's start to the last one's end.
"""

import argparse
import asyncio
import itertools
import json
import tempfile
import zlib
from pathlib import Path
from statistics import fmean

import numpy as np

import etude
from etude.core.environment import Environment, Limits, Observation
from etude.core.records import Problem, Verdict
from etude.tasks.task import Task

TURNS, PROMPTS, GROUP = 4, 4, 4
MODES = {
    "synchronous": {},
    "lag_1_draining": {"max_lag": 1},
    "lag_2_in_flight": {"max_lag": 2, "update_in_flight": True},
}
STARTED: dict[str, itertools.count] = {}


def latency(problem: str, sample: int) -> float:
    """In medians."""
    return float(np.random.default_rng([int(problem), sample]).lognormal(0, 1))


class SlowTools(Environment):
    limits = Limits(turns=TURNS, stop_loops=False, lockstep=False)

    def __init__(self, problem: Problem, median: float) -> None:
        self.problem, self.median = problem, median

    async def __aenter__(self) -> "SlowTools":
        self.seconds = self.median * latency(
            self.problem.id, next(STARTED.setdefault(self.problem.id, itertools.count()))
        )
        return self

    async def respond(self, text: str) -> Observation:
        await asyncio.sleep(self.seconds / TURNS)
        return Observation("The command printed this line, and then it ended. " * 2)

    async def grade(self, text: str, tokens: tuple[int, ...]) -> Verdict:
        return Verdict(False, zlib.crc32(bytes(token % 256 for token in tokens)) / 2**32)


class Waiting(Task):
    name: str = "waiting"
    median: float = 0.0

    def problems(self, split: str) -> list[Problem]:
        return [Problem(str(n), "waiting", f"Task {n}.", {}) for n in range(1000 * (split == "train"))]

    def verify(self, problem: Problem, completion: str, tokens: tuple[int, ...] = ()) -> Verdict:
        raise NotImplementedError("the environment grades")

    def environment(self, problem: Problem) -> Environment:
        return SlowTools(problem, self.median)


def run(steps: int, median: float, **settings: object) -> dict[str, float]:
    STARTED.clear()
    with tempfile.TemporaryDirectory() as folder:
        metrics = etude.train(
            model={"scratch": {"causal": "qwen3", "width": 128, "layers": 4}},
            task=Waiting(median=median),
            curriculum="fixed",
            sampling={"max_tokens": 4},
            steps=steps,
            prompts_per_step=PROMPTS,
            group_size=GROUP,
            eval=False,
            out=Path(folder, "run"),
            quiet=True,
            **settings,
        ).metrics
    seconds, waiting = (fmean(step[key] for step in metrics) for key in ("seconds", "rollout_seconds"))
    oldest = max(step.get("oldest_lag", 0) for step in metrics)
    return {"step": seconds, "rollouts": waiting, "training": seconds - waiting, "oldest_lag": oldest}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    run(1, 0.0)
    trial = run(3, 0.0)
    batches = (itertools.product(range(step * PROMPTS, (step + 1) * PROMPTS), range(GROUP)) for step in range(steps))
    slowest = fmean(max(latency(str(problem), sample) for problem, sample in batch) for batch in batches)
    median = (3 * trial["training"] - trial["rollouts"] / 2) / slowest  # about half of decoding hides behind tools
    results = {mode: run(steps, median, **settings) for mode, settings in MODES.items()}
    synchronous = results["synchronous"]
    summary = {mode: synchronous["step"] / results[mode]["step"] for mode in list(MODES)[1:]}
    ratio = synchronous["rollouts"] / synchronous["training"]
    print(json.dumps({**summary, "rollouts_over_training": ratio, "median_latency": median, "seconds": results}))


if __name__ == "__main__":
    main()
