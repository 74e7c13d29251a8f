"""What an open bubblewrap sandbox sees: an image or the machine's own programs, read-only, and a working copy."""

import functools
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from etude.core.errors import EtudeError
from etude.sandbox import bubblewrap
from etude.sandbox.bubblewrap import HOSTS

WORKSPACE = "/testbed"
"""The folder that an agent works in, as R2E-Gym's images name it."""

_ORIGINAL = "/.original"
_MADE_HERE = {"dev", "proc", "sys", "tmp", WORKSPACE[1:]}
_DESCRIBE = (
    "import json, site, sys; print(json.dumps([sys.executable, [sys.prefix, sys.base_prefix], site.getsitepackages()]))"
)


@dataclass(frozen=True, slots=True)
class Interpreter:
    """A Python on this machine, for images that hold a project and no system."""

    executable: str
    prefixes: Sequence[str]
    packages: Sequence[str]

    def folders(self) -> Iterator[Path]:
        """What it needs, and no more of the folders that hold it."""
        homes = {home for prefix in self.prefixes for home in (Path(prefix), Path(prefix).resolve())} - {Path("/usr")}
        for home in sorted(homes):
            yield from filter(Path.exists, (home / part for part in ("bin", "lib", "lib64", "pyvenv.cfg")))


@functools.cache
def interpreter(python: Path | None) -> Interpreter:
    """By default, the one that etude runs in."""
    try:
        described = subprocess.run([python or sys.executable, "-Ic", _DESCRIBE], capture_output=True, check=True)
        return Interpreter(*json.loads(described.stdout))
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise EtudeError(f"{python} is not a working Python. Name one such as .venv/bin/python.") from None


@functools.cache
def has_overlays(executable: str) -> bool:
    """They need bubblewrap 0.11, and a kernel that allows them."""
    trial = [executable, "--ro-bind", "/", "/", "--overlay-src", str(HOSTS.parent), "--tmp-overlay", "/tmp", "true"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def has_system(root: Path | None) -> bool:
    return root is not None and os.path.lexists(root / "bin")


def system(root: Path | None, hidden: Sequence[str], python: Interpreter | None) -> list[str]:
    """Arguments that mount everything but the workspace. `python` is for a `root` with no system of its own."""
    words = []
    for entry in sorted(root.iterdir()) if root else ():
        if entry.name == "etc" and (entry.is_symlink() or not _is_plain_file(entry / "hosts")):
            words += _mirror_without_hosts(entry)
        elif entry.name not in _MADE_HERE and f"/{entry.name}" not in hidden:
            words += _mirror(entry, f"/{entry.name}")
    for path in hidden if root else ():
        if root and path.count("/") > 1 and not path.startswith(WORKSPACE):
            words += _mask(root / path[1:], path)
    if python:
        for folder in (*map(Path, (*bubblewrap.SYSTEM, "/etc/alternatives")), *python.folders()):
            words += ["--dir", str(folder.parent), *_mirror(folder, str(folder))]
        for copy in _installed_copies(root, python) if root else ():
            words += _mask(copy, str(copy))
    return [*words, "--dir", "/etc", "--ro-bind", str(HOSTS), "/etc/hosts"]


def workspace(root: Path | None, hidden: Sequence[str], disk_bytes: int, overlay: bool) -> tuple[list[str], str]:
    """Arguments that mount a writable workspace, and the script that fills it. Nothing is written to disk."""
    empty = bubblewrap.memory_folder(WORKSPACE, disk_bytes)
    if root is None:
        return empty, ""
    original = root / WORKSPACE[1:]
    if original.is_symlink() or not original.is_dir():
        raise EtudeError(f"The image {root} has no folder {WORKSPACE}. Make it again.")
    unwanted = [path.removeprefix(f"{WORKSPACE}/") for path in hidden if path.startswith(WORKSPACE)]
    if overlay and os.getuid() in (0, original.stat().st_uid):  # An overlay keeps the files' owners.
        return ["--overlay-src", str(original), "--tmp-overlay", WORKSPACE], removing(unwanted)
    words = [*empty, "--ro-bind", str(original), _ORIGINAL]
    for name in unwanted:
        words += _mask(original / name, f"{_ORIGINAL}/{name}")
    names = sorted({entry.name for entry in original.iterdir()} - {*unwanted, ".venv"})
    words += _mirror(original / ".venv", f"{WORKSPACE}/.venv")  # Often most of the image, so it is not copied.
    copy = ["cp", "-dR", "--preserve=mode,timestamps", *(f"{_ORIGINAL}/{name}" for name in names), WORKSPACE]
    return words, shlex.join(copy) if names else ""


def removing(paths: Sequence[str]) -> str:
    """Empty folders may stay, since an ordinary user's Apptainer cannot remove the image's."""
    names = shlex.join(paths)
    return f"rm -rf {names} || [[ -z $(find {names} ! -type d 2>/dev/null) ]]" if paths else ""


def _mirror(source: Path, target: str) -> list[str]:
    """A link stays a link, since an image's own would lead to the machine's files if it were followed here."""
    if source.is_symlink():
        return ["--symlink", str(source.readlink()), target]
    return ["--ro-bind", str(source), target] if source.exists() else []


def _mirror_without_hosts(etc: Path) -> list[str]:
    """For an /etc with no file to mount the hosts on. Mounted whole, it would be read-only, and none could be made."""
    names = [] if etc.is_symlink() else sorted({entry.name for entry in etc.iterdir()} - {"hosts"})
    return ["--dir", "/etc", *(word for name in names for word in _mirror(etc / name, f"/etc/{name}"))]


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _mask(source: Path, target: str) -> list[str]:
    if source.is_symlink() or not source.exists():
        return []
    return ["--tmpfs", target, "--remount-ro", target] if source.is_dir() else ["--ro-bind", "/dev/null", target]


def _installed_copies(root: Path, python: Interpreter) -> Iterator[Path]:
    """Releases of the project itself, which may hold the fix."""
    tops = (root / WORKSPACE[1:], root / WORKSPACE[1:] / "src")
    modules = [file for top in tops for file in top.glob("*.py")]
    packages = [file.parent for top in tops for file in top.glob("*/__init__.py")]
    sites = {*map(Path, python.packages), *Path("/usr").glob("lib/python3*/*-packages")}
    sites |= {site for home in (*python.prefixes, "/usr/local") for site in Path(home).glob("lib/python3*/*-packages")}
    return (site / own.name for site in sorted(sites) for own in (*modules, *packages))
