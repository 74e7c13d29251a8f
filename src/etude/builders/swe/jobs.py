"""What the commands on repair tasks share."""

import asyncio
import itertools
import json
import os
import shutil
import subprocess
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock

from etude.config.overrides import override
from etude.core.errors import EtudeError
from etude.runs import atomic
from etude.tasks.named.r2e_gym import R2EGym

Item = TypeVar("Item")
Result = TypeVar("Result")
Log = Callable[[str], None]


def task_with(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> R2EGym:
    """The task with the overrides, which are a recipe's `task` settings, with or without that prefix."""
    return R2EGym.parse(
        override(defaults, {key.removeprefix("task."): value for key, value in overrides.items()}), "task."
    )


async def in_order(
    work: Callable[[Item], Coroutine[Any, Any, Result]], items: Iterable[Item], jobs: int | None
) -> AsyncGenerator[tuple[Item, Result]]:
    """Yields results in order, working on `jobs` items at once (by default one a core). Closing it cancels them."""
    waiting, running = iter(items), deque[tuple[Item, asyncio.Task[Result]]]()
    try:
        while True:
            for item in itertools.islice(waiting, (jobs or os.cpu_count() or 1) - len(running)):
                running.append((item, asyncio.create_task(work(item))))
            if not running:
                return
            result = await running[0][1]
            yield running.popleft()[0], result
    finally:
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)


@contextmanager
def locked(out: Path, images: Path) -> Iterator[None]:
    """Keeps a second command out of the folder, and leaves no unfinished image in it, from now or from a crash."""
    images.mkdir(parents=True, exist_ok=True)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise EtudeError(f"Another command is writing to {out}. Wait for it, or choose another --out.") from None
    with lock:
        try:
            yield
        finally:
            for leftover in images.glob(f"{atomic.UNFINISHED}*"):
                delete(leftover)


def draft_of(image: Path) -> Path:
    """Where to make an image, so that half of one is never taken for a whole."""
    delete(draft := image.with_name(atomic.UNFINISHED + image.name))
    return draft


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        subprocess.run(["chmod", "-R", "u+rwX", path], check=False)  # Images hold read-only folders.
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)
