"""Proves that repair tasks are sound: the true fix scores 1, and no change scores 0."""

import asyncio
import json
from collections.abc import Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

from etude.builders.swe.jobs import in_order, task_with
from etude.core.errors import EtudeError
from etude.core.records import Row
from etude.runs import atomic
from etude.sandbox.session import WreckedError
from etude.tasks.named.r2e_gym import BUILT, PREPARED, R2EGym


def check(
    source: Path,
    overrides: Mapping[str, Any] = {},
    jobs: int | None = None,
    tell: Callable[[str, str | None], None] = lambda name, fault: None,
    sound: Path | None = None,
) -> dict[str, str | None]:
    """What is wrong with each task, if anything. `source` is a file of rows, or a folder that `etude swe` wrote.

    `sound` is where to list the sound training tasks. It leaves out held-out ones, which `train_ids` would refuse.
    """
    files: dict[str, Path] = {split: source / name for split, name in PREPARED.items() if (source / name).is_file()}
    if source.is_dir() and not files and not (source / BUILT).is_file():
        raise EtudeError(f"{source} has no {BUILT} or {PREPARED['train']}. Run `etude swe build` or `prepare` first.")
    task = task_with({"train": False, "test": False, **(files or {"train": source})}, overrides)
    task.check()
    rows = [problem.row for split in PREPARED for problem in task.problems(split)]
    faults = {}

    async def check_all() -> None:
        async with aclosing(in_order(lambda row: _fault(task, row), rows, jobs)) as results:
            async for row, fault in results:
                faults[row["instance_id"]] = fault
                tell(row["instance_id"], fault)

    asyncio.run(check_all())
    if sound:
        names = (row["instance_id"] for row in rows if row["split"] == "train")
        atomic.write_text(sound.absolute(), "".join(f"{name}\n" for name in names if faults[name] is None))
    return faults


async def _fault(task: R2EGym, row: Row) -> str | None:
    repository, expected = task.repository(row), json.loads(row["expected_output_json"])
    if not repository.true_fix:
        return "the row has no true fix outside its tests"
    try:
        if not (fixed := await repository.test_true_fix()).passes(expected):
            return f"the true fix scores 0: {fixed.fault or 'the tests end otherwise than the row expects'}"
        return "no change scores 1" if (await repository.test("")).passes(expected) else None
    except (EtudeError, WreckedError) as error:
        return f"its sandbox broke: {error}"
