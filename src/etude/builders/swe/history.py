"""Reads the user's own git repository. Nothing here writes to it."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from etude.core.errors import EtudeError
from etude.envs.swe import patches

_DIFF = ("--no-renames", "--no-ext-diff", "--no-textconv", "--no-color", "--no-relative")
_TEST_MODULE = re.compile(r"(?:^|/)(?:test_[^/]*|[^/]*_test|tests)\.py$")
_TRAILER = re.compile(r"^[\w-]+-by:.*\n?", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Commit:
    hash: str
    parent: str
    sources: Sequence[str]
    tests: Sequence[str]
    """The files of tests, and their data, that it touches."""

    @property
    def test_modules(self) -> list[str]:
        return list(filter(_TEST_MODULE.search, self.tests))


class History:
    def __init__(self, repository: Path) -> None:
        self._command = ["git", "-C", str(repository)]
        folder = Path(self._git("rev-parse", "--absolute-git-dir").strip())
        self._command = ["git", "--literal-pathspecs", "-c", "core.autocrlf=false", f"--git-dir={folder}"]
        name = folder.parent.name if folder.name == ".git" else folder.name.removesuffix(".git")
        self.name = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip(".-")[:100] or "repo"

    def candidates(self, most_lines: int) -> Iterator[Commit]:
        """Newest first, the commits that change both a test module and a few lines of Python source."""
        log = self._git("log", "--no-merges", "--no-show-signature", "--format=%x01%H %P", "--numstat", "-z", *_DIFF)
        for entry in log.split("\x01")[1:]:
            header, *stats = entry.rstrip("\0").split("\0")
            files = [stat.lstrip("\n").split("\t", 2) for stat in stats]
            sources = {path: (added, deleted) for added, deleted, path in files if patches.is_source(path)}
            size = sum(int(n) for path, counts in sources.items() if path.endswith(".py") for n in counts if n != "-")
            own, _, parent = header.partition(" ")
            commit = Commit(own, parent, list(sources), [path for *_, path in files if patches.is_test(path)])
            if parent and commit.test_modules and 0 < size <= most_lines:
                yield commit

    def message(self, commit: Commit) -> str:
        message = self._git("log", "-1", "--no-show-signature", "--format=%B", commit.hash, "--")
        return _TRAILER.sub("", message).strip().encode(errors="replace").decode()

    def fix(self, commit: Commit) -> list[patches.Change]:
        return patches.read_patch(
            self._git("diff-tree", "-p", *_DIFF, commit.parent, commit.hash, "--", *commit.sources)
        )

    def export(self, revision: str, folder: Path, paths: Sequence[str] = ()) -> None:
        """Writes a commit's files, or those of `paths` that it has. `git archive` would honour export-ignore."""
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            index, place = {"GIT_INDEX_FILE": f"{scratch}/index"}, ("-C", str(folder), "--work-tree=.")
            self._git(*place, "-c", "core.splitIndex=false", "read-tree", revision, **index)
            names = self._git(*place, "ls-files", "-z", "--", *paths, **index)
            self._git(*place, "checkout-index", "--stdin", "-z", stdin=names, **index)

    def _git(self, *arguments: str, stdin: str = "", **variables: str) -> str:
        try:
            done = subprocess.run(
                [*self._command, *arguments], input=os.fsencode(stdin), capture_output=True, env=os.environ | variables
            )
        except FileNotFoundError:
            raise EtudeError("git is not installed, and tasks are built with it.") from None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise EtudeError(f"git cannot read the repository: {cause}\nGive the folder of a full clone.")
        return done.stdout.decode(errors="surrogateescape")
