"""From R2E-Gym's rows and two lists of ids to ordered training and validation files, and their images."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from etude.builders.swe.images import Store, checksum
from etude.builders.swe.jobs import Log, as_lines, holding, in_order, task_with
from etude.core.errors import EtudeError
from etude.core.records import Row, Split
from etude.curricula.staged_order import StagedOrder
from etude.data.text import read_json, read_text
from etude.runs import atomic
from etude.tasks.named.r2e_gym import IMAGES, PREPARED

CHECKSUMS = "checksums.json"
PASS_RATES = {
    "aio-libs/aiohttp": 1 / 27,
    "datalad/datalad": 1 / 2,
    "nedbat/coveragepy": 0.0,
    "numpy/numpy": 38 / 105,
    "pandas-dev/pandas": 3 / 16,
    "pylons/pyramid": 0.0,
    "python-pillow/Pillow": 123 / 290,
    "scrapy/scrapy": 2 / 5,
    "tornadoweb/tornado": 1 / 27,
}
"""Of the MLPerf benchmark's starting model, by which its curriculum-v2 ranks the tasks."""


def prepare(
    out: Path,
    overrides: Mapping[str, Any],
    *,
    staged: bool = True,
    images: bool = True,
    pull_with: str | None = None,
    registry: str = "docker.io",
    verify: bool = False,
    jobs: int = 2,
    log: Log = lambda line: None,
) -> dict[Split, list[Row]]:
    """`overrides` are the task's settings: its rows, ids and sandbox. The same call resumes."""
    task = task_with({}, overrides)
    task.check_ids()
    store = Store.of(task.sandbox, task.images or out / IMAGES, pull_with) if images else None
    splits = {split: task.rows(split) for split in PREPARED}
    if staged:
        splits["train"] = _staged(splits["train"])
    with holding(out, task.images or out / IMAGES):
        if stale := [name for split, name in PREPARED.items() if not splits[split] and (out / name).exists()]:
            raise EtudeError(
                f"{out} has a {stale[0]} and these settings make none, so the two files could share tasks. "
                "Give the same ids as before, or choose another --out."
            )
        sums = _Checksums(out / CHECKSUMS)
        for split, rows in splits.items():
            if rows:
                _write(out / PREPARED[split], as_lines(rows), sums)
        if store:
            wanted = list({row["instance_id"]: row for rows in splits.values() for row in rows}.values())
            asyncio.run(_fetch_all(store, wanted, sums, registry, verify, jobs, log))
    return splits


def _staged(rows: Sequence[Row]) -> list[Row]:
    try:
        return [
            rows[place] for place in StagedOrder(pass_rates=PASS_RATES, lines_column="num_non_test_lines").order(rows)
        ]
    except EtudeError as error:
        raise EtudeError(f"These rows cannot take curriculum-v2's order, so pass --order source. {error}") from None


class _Checksums(dict[str, str]):
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            super().__init__(read_json(read_text(path)) if path.exists() else {})
        except (ValueError, TypeError):
            raise EtudeError(
                f"{path} is damaged. Delete it, and the images that are there will be read again."
            ) from None

    def record(self, name: str, value: str) -> None:
        self[name] = value
        atomic.write_text(self.path, json.dumps(self, indent=1, sort_keys=True) + "\n")


def _write(path: Path, text: str, sums: _Checksums) -> None:
    if path.exists() and checksum(path) != sums.get(path.name) and path.read_bytes() != text.encode():
        raise EtudeError(f"{path} is not as `etude swe prepare` left it. Move it, or choose another --out.")
    atomic.write_text(path, text)
    sums.record(path.name, checksum(path))


async def _fetch_all(
    store: Store, rows: Sequence[Row], sums: _Checksums, registry: str, verify: bool, jobs: int, log: Log
) -> None:
    async def fetch(row: Row) -> str | EtudeError:
        if not (reference := row["docker_image"]):
            return EtudeError("its row has no docker_image.")
        place = store.place(row["instance_id"], reference)
        try:
            is_there = await store.has(place)
            is_damaged = is_there and verify and place in sums and await store.checksum(place) != sums[place]
            if is_damaged or not is_there:
                await store.fetch(place, _located(reference, registry))
            elif place in sums:
                return "verified" if verify else "already there"
            sums.record(place, await store.checksum(place))
        except EtudeError as error:
            return error
        return "had changed, and was pulled again" if is_damaged else "found" if is_there else "pulled"

    failures = []
    async with aclosing(in_order(lambda item: fetch(item[1]), enumerate(rows, 1), jobs)) as results:
        async for (number, row), result in results:
            log(f"{number}/{len(rows)} {row['instance_id']}: {result}")
            failures += [result] if isinstance(result, EtudeError) else []
    if failures:
        raise EtudeError(
            f"{len(failures)} of {len(rows)} images are missing. For the first, {failures[0]}\n"
            "The others are kept: the same command tries these again."
        )


def _located(reference: str, registry: str) -> str:
    """As in Docker, a first part with a dot or a port is the name of a registry."""
    first, slash, _ = reference.partition("/")
    return reference if slash and {".", ":"} & set(first) else f"{registry.rstrip('/')}/{reference}"
