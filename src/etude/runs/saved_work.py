"""Counts the work that is saved in some folders. A Slurm job runs this, to see whether it has made progress."""

import sys
from pathlib import Path

from etude.runs.checkpoints import Checkpoints
from etude.runs.logs import Log


def saved_work(folder: Path) -> int:
    """A number that rises whenever a run or an evaluation in `folder` has saved something that it need not redo."""
    work = sum(attempt["error"] is None for path in folder.glob("**/attempts/**/*.jsonl") for attempt in Log(path))
    for checkpoints in map(Checkpoints, folder.glob("**/checkpoints")):
        if steps := checkpoints.steps():
            work += steps[-1] + 1 + checkpoints.state(steps[-1])["progress"]["evaluated_step"]
    return work


if __name__ == "__main__":
    print(sum(saved_work(Path(name)) for name in sys.argv[1:]))
