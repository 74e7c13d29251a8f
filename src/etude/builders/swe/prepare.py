"""Makes ordered training and validation files from R2E-Gym's rows and two lists of ids, and pulls their images."""

import asyncio
import hashlib
import json
import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from etude.builders.swe.jobs import Log, as_lines, delete, draft_of, in_order, locked, task_with
from etude.core.errors import EtudeError
from etude.core.records import Row, Split
from etude.curricula.named.orders import StagedOrder
from etude.data.text import read_json, read_text
from etude.runs import atomic
from etude.sandbox.backends import Backend, Bubblewrap, Docker
from etude.sandbox.programs import last_words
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
"""The pass rates of the MLPerf benchmark's starting model, by which its curriculum-v2 ranks the tasks."""


PULLERS = ("apptainer", "podman", "docker")


@dataclass(frozen=True)
class ImageStore:
    """Pulls images with an engine's own client, and converts them for the back end that will run them.

    They are kept in the back end's engine, or in `folder` as SIF files or root folders.
    """

    backend: Backend
    folder: Path
    puller: str

    @classmethod
    def of(cls, backend: Backend, folder: Path, puller: str | None) -> Self:
        choices = PULLERS if isinstance(backend, Bubblewrap) else (backend.name,)
        if puller and puller not in choices:
            raise EtudeError(f"--pull-with must be one of: {', '.join(choices)}, for {backend.name}.")
        choices = (puller,) if puller else choices
        if not (found := next(filter(shutil.which, choices), None)):
            raise EtudeError(f"Pulling images needs {' or '.join(choices)}. Install it, or pass --no-images.")
        return cls(backend, folder, found)

    def place(self, name: str, reference: str) -> str:
        """A path below `folder`, or the name that the engine knows."""
        if isinstance(self.backend, Docker):
            return reference
        return name if isinstance(self.backend, Bubblewrap) else f"{name}.sif"

    async def has(self, place: str) -> bool:
        return (
            bool(await self._engine_id(place)) if isinstance(self.backend, Docker) else (self.folder / place).exists()
        )

    async def checksum(self, place: str) -> str:
        if isinstance(self.backend, Docker):
            return await self._engine_id(place)
        return await asyncio.to_thread(checksum, self.folder / place)

    async def fetch(self, place: str, source: str) -> None:
        if isinstance(self.backend, Docker):
            await _run(self.puller, "pull", "--quiet", "--", source)
            await _run(self.puller, "tag", "--", source, place)
            return
        draft = draft_of(target := self.folder / place)
        if self.puller == "apptainer":
            as_folder = ["--sandbox", "--fix-perms"] if isinstance(self.backend, Bubblewrap) else []
            await _run("apptainer", "build", "--disable-cache", *as_folder, str(draft), f"docker://{source}")
        else:
            await self._export(source, draft)
        delete(target)
        draft.rename(target)

    async def _export(self, source: str, folder: Path) -> None:
        """The engine is left as it was found, since it would otherwise hold a second copy of every image."""
        was_there, container = await self._engine_id(source), f"etude-{secrets.token_hex(8)}"
        archive = draft_of(folder.with_name(f"{folder.name}.tar"))
        try:
            await _run(self.puller, "create", "--name", container, "--network", "none", "--", source, "true")
            await _run(self.puller, "export", "--output", str(archive), container)
            folder.mkdir()
            plain = ("--no-same-owner", "--no-same-permissions", "--anchored", "--exclude=dev/*")
            await _run("tar", "--extract", *plain, "--file", str(archive), "--directory", str(folder))
        finally:
            delete(archive)
            for removal in (["rm", "--force", container], *([] if was_there else [["rmi", "--", source]])):
                with suppress(EtudeError):
                    await _run(self.puller, *removal)

    async def _engine_id(self, reference: str) -> str:
        try:
            found = await _run(self.puller, "image", "inspect", "--format", "{{.Id}}", "--", reference)
        except EtudeError:
            return ""
        return found.strip().removeprefix("sha256:")


def checksum(path: Path) -> str:
    """SHA-256 of a file, or of a folder's names, links and files."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    digest = hashlib.sha256()
    for entry in sorted(Path(top, name) for top, folders, files in os.walk(path) for name in folders + files):
        content = entry.readlink() if entry.is_symlink() else checksum(entry) if entry.is_file() else ""
        digest.update(os.fsencode(f"{entry.relative_to(path)}\0{content}\0"))
    return digest.hexdigest()


async def _run(*command: str) -> str:
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    try:
        output, errors = await process.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGINT)  # Engines tidy up after this one.
        await process.communicate()
        raise
    if process.returncode:
        raise EtudeError(f"`{' '.join(command[:2])}` failed: {last_words(errors)}")
    return output.decode(errors="replace")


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
    """Writes the splits and fetches their images. `overrides` are the task's settings. The same call resumes."""
    task = task_with({}, overrides)
    task.check_ids()
    store = ImageStore.of(task.sandbox, task.images or out / IMAGES, pull_with) if images else None
    splits = {split: task.rows(split) for split in PREPARED}
    if staged:
        splits["train"] = _staged(splits["train"])
    with locked(out, task.images or out / IMAGES):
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
    store: ImageStore, rows: Sequence[Row], sums: _Checksums, registry: str, verify: bool, jobs: int, log: Log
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
    """The image's name with its registry. As in Docker, a first part with a dot or a port is one already."""
    first, slash, _ = reference.partition("/")
    return reference if slash and {".", ":"} & set(first) else f"{registry.rstrip('/')}/{reference}"
