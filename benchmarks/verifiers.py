"""The verifiers' error rate and speed beside math-verify's, the sandbox's speed, and how runaway answers end.

python benchmarks/verifiers.py [FOLDER]

FOLDER (by default ../shared) holds third-party rows: vectors/verifier-cases.jsonl and data/.
"""

import functools
import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import math_verify

from etude.tasks.task import Task
from etude.verifiers import maths

task_named = functools.cache(Task.parse)

PROGRAM = {"text": "Return 1.", "test_list": ["assert f() == 1"]}
RUNAWAYS = {
    "endless_loop": "while True: pass",
    "huge_allocation": "hoard = [bytearray(1 << 26) for _ in range(1 << 20)]",
    "flood_of_output": "while True: print('x' * 9999)",
}
GRACE_SECONDS = 1.0  # for killing and reporting


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def by_etude(case):
    return task_named(case["task"]).grade(case["completion"], case["row"]).correct


def by_math_verify(case):
    row = case["row"]
    gold = row["reward_model"]["ground_truth"] if case["task"] == "guru" else row["answer"].split("####")[-1].strip()
    return math_verify.verify(math_verify.parse(f"\\boxed{{{gold}}}"), math_verify.parse(case["completion"]))


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def error_rate(judge, cases):
    return round(sum(judge(case) != case["correct"] for case in cases) / len(cases), 3)


def race(cases):
    """One pass each, on one thread, so that neither side gains by having seen the same answers before."""
    ours, our_seconds = timed(list, map(by_etude, cases))
    theirs, their_seconds = timed(list, map(by_math_verify, cases))
    return {
        "answers": len(cases),
        "etude_per_second": round(len(cases) / our_seconds),
        "math_verify_per_second": round(len(cases) / their_seconds),
        "speedup": round(their_seconds / our_seconds, 1),
        "etude_accepts": sum(ours),
        "math_verify_accepts": sum(theirs),
    }


def mismatched_expressions(rows):
    """Each MATH-500 gold that is an expression, answered with the next one. Nearly all of these need sympy."""
    rows = [row for row in rows if any(mark in row["answer"] for mark in ("sqrt", "pi", "x^"))]
    pairs = itertools.pairwise(rows)
    return [{"task": "math", "row": row, "completion": f"\\boxed{{{other['answer']}}}"} for row, other in pairs]


def programs(file):
    task = Task.parse({"name": "humaneval", "test": file})
    problems = list(task.problems("test"))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        verdicts, seconds = timed(lambda: list(threads.map(lambda it: task.verify(it, it.solution), problems)))
    passed = sum(verdict.correct for verdict in verdicts)
    return {"programs": len(problems), "passed": passed, "per_second": round(len(problems) / seconds, 1)}


def runaway(name, row, completion, right, limit):
    correct, seconds = timed(by_etude, {"task": name, "row": row, "completion": completion})
    recovered = by_etude({"task": name, "row": row, "completion": right})
    contained = not correct and seconds < limit + GRACE_SECONDS and recovered
    return {"seconds": round(seconds, 2), "limit": limit, "contained": contained}


def runaways():
    right, limit = "```python\ndef f(): return 1\n{}\n```", task_named("mbpp").sandbox.seconds
    ends = {
        kind: runaway("mbpp", PROGRAM, right.format(code), right.format(""), limit) for kind, code in RUNAWAYS.items()
    }
    tower = runaway("math", {"answer": "7"}, r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\sqrt{49}=7}", maths.SECONDS)
    return ends | {"tower_of_powers": tower}


def main(folder):
    cases = read(folder / "vectors/verifier-cases.jsonl")
    maths_cases = [case for case in cases if case["peers"]["math_verify"] is not None]
    # The labelled cases come first, which also takes both sides' imports and start-up out of the timings.
    errors = {
        "cases": len(cases),
        "etude": error_rate(by_etude, cases),
        "maths_cases": len(maths_cases),
        "etude_on_maths": error_rate(by_etude, maths_cases),
        "math_verify_on_maths": error_rate(by_math_verify, maths_cases),
    }
    speed = {name: race(read(folder / f"data/generations/{name}.jsonl")) for name in ("gsm8k", "math")}
    speed["expressions"] = race(mismatched_expressions(read(folder / "data/math/test.jsonl")))
    humaneval = programs(folder / "data/humaneval/test.jsonl")
    print(json.dumps({"error_rate": errors, "speed": speed, "humaneval": humaneval, "runaways": runaways()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared")
