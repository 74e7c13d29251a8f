"""The bubblewrap command that cuts a program off from the network, other processes and the user's files."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from etude.core.errors import EtudeError

WORKING_FOLDER = "/scratch"
"""Not /tmp, where an interpreter that lives under it would show as a folder."""

HOSTNAME = "sandbox"
HOSTS = Path(__file__).with_name("hosts")
"""Resolves `localhost` and `HOSTNAME`, for tests that start a server of their own."""

# Not the whole of /usr: containers often keep the user's project in /usr/src.
SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")


class SandboxError(EtudeError):
    """The sandbox itself failed, which says nothing about the program in it."""


class KilledError(SandboxError):
    """The sandbox died under a program. That is the program's doing only if it happens again in a new sandbox.

    A program can make its sandbox end just as a kill from outside would, by lowering the first process's limits.
    So the second try is what counts: a broken verdict for the first would be a way to dodge a 0.
    """


def executable() -> str:
    """The copy that scripts/install-sandbox put in this environment, or else the system's."""
    found = shutil.which("bwrap", path=Path(sys.prefix, "bubblewrap", "bin")) or shutil.which("bwrap")
    if found is None:
        raise SandboxError("bubblewrap (bwrap) is not installed.")
    return found


def command(readable: Iterable[Path], disk_bytes: int) -> list[str]:
    """What goes before a command that sees only the system's programs, `readable` and an empty working folder.

    The command becomes process 1. If `throwaway_user` gives an id, it starts as root and must change to that id.
    """
    words = isolation((WORKING_FOLDER, "/tmp", "/dev/shm"), disk_bytes)
    for path in (*map(Path, SYSTEM), *readable):
        # Without --dir, the folders above a mount are made private to root.
        words += ["--dir", str(path.parent), "--ro-bind-try", str(path), str(path)]
    words += ["--ro-bind", str(HOSTS), "/etc/hosts"]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKING_FOLDER, "--"]


def isolation(writable: Iterable[str], disk_bytes: int) -> list[str]:
    """The start of every sandbox's command: its namespaces, /proc, /dev and some empty folders."""
    words = [executable(), "--as-pid-1", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-cgroup-try"]
    words += ["--unshare-uts", "--hostname", HOSTNAME, "--cap-drop", "ALL"]
    words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if _is_root() else ["--unshare-user"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    return words + [word for folder in writable for word in memory_folder(folder, disk_bytes)]


def memory_folder(path: str, size: int) -> list[str]:
    return ["--perms", "1777", "--size", str(size), "--tmpfs", path]


def throwaway_user() -> int | None:
    """An id for root's programs to run under, since the kernel exempts root from the limit on processes.

    That limit counts by user, so each sandbox gets its own id, from a range that systemd's conventions leave unused.
    An ordinary user needs none: there the count is per user namespace.
    """
    return 0x7100_0000 + secrets.randbelow(0x0E00_0000) if _is_root() else None


def _is_root() -> bool:
    """Whether this is the machine's own root, rather than the root of a rootless container."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]
