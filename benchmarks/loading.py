"""Time and peak memory of loading a large file as a task, beside a plain parse of it into a list.

python benchmarks/loading.py [ROWS]
"""

import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUFFIXES = ("jsonl", "csv", "parquet")


def write(folder, count):
    import pyarrow.json
    import pyarrow.parquet

    with (folder / "rows.jsonl").open("w") as lines, (folder / "rows.csv").open("w", newline="") as cells:
        table = csv.writer(cells)
        table.writerow(["prompt", "answer"])
        for number in range(count):
            prompt = f"A shop has {number} pens and buys 17 more, then gives 4 of them away. How many pens are left?"
            lines.write(json.dumps({"prompt": prompt, "answer": str(number + 13)}) + "\n")
            table.writerow([prompt, number + 13])
    pyarrow.parquet.write_table(pyarrow.json.read_json(folder / "rows.jsonl"), folder / "rows.parquet")


def load(path):
    """All that happens to the rows before a model loads."""
    from etude.tasks.named.custom import Custom
    from etude.tasks.problems import fingerprint, overlap

    task = Custom(train=path)
    train, test = task.problems("train"), task.problems("test")
    start = time.perf_counter()
    overlap(train, test), fingerprint(train)
    return {"rows": len(train) + len(test), "overlap_and_fingerprint_seconds": round(time.perf_counter() - start, 2)}


def parse(path):
    with path.open() as lines:
        return {"rows": len([json.loads(line) for line in lines])}


def in_fresh_process(*arguments):
    return json.loads(subprocess.check_output([sys.executable, __file__, *map(str, arguments)]))


def main():
    match sys.argv[1:]:
        case ["write", folder, count]:
            write(Path(folder), int(count))
            results = {}
        case ["load" | "parse" as job, path]:
            start = time.perf_counter()
            results = (load if job == "load" else parse)(Path(path))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            results |= {"seconds": round(time.perf_counter() - start, 1), "peak_mib": round(peak)}
        case count:
            with tempfile.TemporaryDirectory() as folder:
                in_fresh_process("write", folder, *count or [1_000_000])
                results = {suffix: in_fresh_process("load", f"{folder}/rows.{suffix}") for suffix in SUFFIXES}
                results["plain_jsonl"] = plain = in_fresh_process("parse", f"{folder}/rows.jsonl")
            results["time_ratio"] = round(results["jsonl"]["seconds"] / max(plain["seconds"], 0.1), 2)
            results["memory_ratio"] = round(results["jsonl"]["peak_mib"] / plain["peak_mib"], 2)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
