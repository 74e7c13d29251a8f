"""Pulls an image with an engine's own client, and converts it for the back end that will run it."""

import asyncio
import hashlib
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from etude.builders.swe.jobs import delete, draft_of
from etude.core.errors import EtudeError
from etude.sandbox.backends import Backend, Bubblewrap, Docker
from etude.sandbox.programs import last_words

PULLERS = ("apptainer", "podman", "docker")


@dataclass(frozen=True)
class Store:
    """Where a back end's images are: in its engine, or in `folder` as SIF files or root folders."""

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
