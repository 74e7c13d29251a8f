"""How time and memory grow at ten times the rows, the steps, the group size and the length.

    python benchmarks/scale.py [KIND ...]

Each case is one run of a tiny model in a process of its own. Time is that process's CPU time, and memory is how far its
resident set rose above what the imports take. Nothing stops a completion early, so its length is the one that was set.
It needs Linux. The machine's speed varies by half within a run, so a ratio a little above 10 is noise.
"""

import gc
import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from rig import FORK, KINDS, SIZE, recipes, write_rows

import etude
from etude.config.overrides import override
from etude.runs.run import RunFolder
from etude.training import trainer
from etude.training.logger import RunLogger

USUAL = {"rows": 20_000, "steps": 200, "group_size": 8, "length": 256}
TURN = 32
"""An agent's length is in turns, each of about this many tokens with its observation."""


def resident(field):
    """In MiB: `VmRSS` now, or `VmHWM` at most."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def settings(kind, axis, size, folder):
    """Whatever is not varied is held small, so that it hides as little of the growth as it can."""
    match axis:
        case "rows":
            return {"steps": 2, "task.train": write_rows(folder / "many.jsonl", size)}
        case "steps":
            return {"steps": size, "group_size": 2, "sampling.max_tokens": 4, "eval": True}
        case "group_size":
            return {"steps": 2, "prompts_per_step": 8, "group_size": size, "sampling.max_tokens": 32}
    if kind == "agent":
        limits = {"turns": size // TURN, "stop_loops": False}
        return {"steps": 1, "task.limits": limits, "task.train": [{"prompt": "Guess.", "secret": -1}]}
    return {"steps": 1, "sampling.max_tokens": size}


def measure(table, out):
    before, started, held, clock = resident("VmRSS"), time.process_time(), [], []
    load, record = trainer.load_policy, RunLogger.step

    def load_without_stops(*arguments):
        policy = load(*arguments)
        policy.renderer.stop_tokens = frozenset()
        return policy

    def record_with_memory(*arguments):
        record(*arguments)
        held.append(resident("VmRSS"))
        clock.append(time.process_time())

    trainer.load_policy, RunLogger.step = load_without_stops, record_with_memory
    etude.train(out=out, quiet=True, **table)
    figures = {"seconds": time.process_time() - started, "mib": resident("VmHWM") - before}
    attempts = list(RunFolder(out).rollouts(1))
    means = {name: fmean(attempt[name] for attempt in attempts) for name in ("length", "passes")}
    return figures | means | {"held": held, "clock": clock}


def products(kind, case):
    """A layer's multiplications for a row: its weights' for each token, and attention's for each pair of them.

    A bidirectional model makes them all again in each denoising pass, and every block takes at least one pass.
    """
    once = case["length"] * (13 * SIZE["width"] + case["length"]) * SIZE["width"]
    return once * case["passes"] if kind == "diffusion" else once


def growth(kind, table, axis, folder):
    cases = []
    for size in (USUAL[axis], 10 * USUAL[axis]):
        own = override(table, {"eval": False} | settings(kind, axis, size, folder))
        gc.collect()
        with ProcessPoolExecutor(1, FORK) as process:
            cases.append(process.submit(measure, own, folder / f"{kind}-{axis}-{size}").result())
    usual, large = cases
    figures = {name: [round(case[name], 2) for case in cases] for name in ("seconds", "mib")}
    figures["work"] = round(products(kind, large) / products(kind, usual), 1) if axis == "length" else 10
    figures |= {"time": round(large["seconds"] / usual["seconds"], 1), "memory": round(large["mib"] / usual["mib"], 1)}
    if axis == "length":
        figures |= {name: [case[name] for case in cases] for name in ("length", "passes")}
    if axis == "steps":
        figures["resident_mib"] = {step: round(large["held"][step - 1], 1) for step in (200, 500, 1000, 1500, 2000)}
        figures["seconds_per_200"] = [round(end - start, 1) for start, end in pairwise(large["clock"][199::200])]
    print(kind, axis, figures, file=sys.stderr)
    return figures


def main():
    with tempfile.TemporaryDirectory() as name:
        tables = recipes(folder := Path(name))
        results = {
            kind: {axis: growth(kind, tables[kind], axis, folder) for axis in USUAL} for kind in sys.argv[1:] or KINDS
        }
    cells = [figures for axes in results.values() for figures in axes.values()]
    worst = {f"worst_{cost}_per_work": round(max(c[cost] / c["work"] for c in cells), 2) for cost in ("time", "memory")}
    drift = max(axes["steps"]["resident_mib"][2000] - axes["steps"]["resident_mib"][200] for axes in results.values())
    print(json.dumps({**worst, "drift_mib": round(drift, 1), **results}))


if __name__ == "__main__":
    main()
