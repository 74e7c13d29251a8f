"""Turns a Python repository's history into repair tasks, with no container engine.

A commit makes a task if its tests have the same names before and after its change to the source, one or more of them
start passing, and none stops. The task's image is a folder that holds the parent commit and the hidden tests.
"""

import asyncio
import json
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.builders.swe.jobs import Log, as_lines, delete, draft_of, in_order, locked, task_with
from etude.core.errors import EtudeError
from etude.core.records import Row
from etude.data.rows import read_rows
from etude.envs.swe import patches, rows
from etude.envs.swe.patches import write_patch
from etude.envs.swe.repository import SCRIPT, TESTS, Outcome, Repository, Trial, read_summary
from etude.runs import atomic
from etude.sandbox.backends import Bubblewrap, Image
from etude.sandbox.layout import WORKSPACE
from etude.sandbox.session import WreckedError
from etude.tasks.named.r2e_gym import BUILT, IMAGES, R2EGym

REJECTED = "rejected.jsonl"
_FAILURES_SHOWN = 5


_DIFF = ("--no-renames", "--no-ext-diff", "--no-textconv", "--no-color", "--no-relative")
_TEST_MODULE = re.compile(r"(?:^|/)(?:test_[^/]*|[^/]*_test|tests)\.py$")
_TRAILER = re.compile(r"^[\w-]+-by:.*\n?", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Commit:
    hash: str
    parent: str
    sources: Sequence[str]
    tests: Sequence[str]
    """The test files and test data that the commit touches."""

    @property
    def test_modules(self) -> list[str]:
        return list(filter(_TEST_MODULE.search, self.tests))


class History:
    """Reads the user's git repository, and never writes to it."""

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


def build(
    repository: Path,
    out: Path,
    overrides: Mapping[str, Any] = {},
    *,
    limit: int | None = None,
    max_lines: int = 50,
    jobs: int | None = None,
    log: Log = lambda line: None,
) -> list[Row]:
    """The repository's tasks in `out`, newest first. The same call resumes, and other repositories' tasks stay."""
    task, history = task_with({"train": False}, overrides), History(repository)
    if not isinstance(task.sandbox, Bubblewrap):
        raise EtudeError("Built tasks run under bubblewrap only. Remove sandbox.name.")
    task.check()
    commits = list(history.candidates(max_lines))
    if not commits:
        raise EtudeError(
            f"No commit of {repository} changes both a test module and 1 to {max_lines} lines of Python source. "
            "Raise --max-lines, or fetch the whole history."
        )
    with locked(out, out / IMAGES):
        builder = _Builder(task, history, out.absolute(), log)
        asyncio.run(builder.run(commits, limit, jobs))
    if not (made := builder.made(commits)):
        [(reason, count)] = Counter(builder.rejected[commit.hash]["reason"] for commit in commits).most_common(1)
        raise EtudeError(
            f"None of {len(commits)} commits makes a task. For {count} of them, {reason}\n"
            "If the tests need packages, set sandbox.python to an interpreter that has them and pytest."
        )
    return made


class _UnsoundError(Exception):
    """Why a commit makes no task."""


@dataclass
class _Builder:
    task: R2EGym
    history: History
    out: Path
    log: Log

    def __post_init__(self) -> None:
        self.tasks, rejected = self._stored(BUILT), self._stored(REJECTED)
        self._settings = self.task.sandbox.to_table() | {"test_seconds": self.task.test_seconds.test}
        self.rejected = {name: row for name, row in rejected.items() if row.get("settings") == self._settings}

    def made(self, commits: list[Commit]) -> list[Row]:
        return [self.tasks[commit.hash] for commit in commits if commit.hash in self.tasks]

    async def run(self, commits: list[Commit], limit: int | None, jobs: int | None) -> None:
        untried = [commit for commit in commits if commit.hash not in self.tasks and commit.hash not in self.rejected]
        wanted = (limit or len(commits)) - len(self.made(commits))
        async with aclosing(in_order(self._attempt, untried if wanted > 0 else [], jobs)) as results:
            async for commit, result in results:
                if isinstance(result, str):
                    self.rejected[commit.hash] = {
                        "commit_hash": commit.hash,
                        "reason": result,
                        "settings": self._settings,
                    }
                    atomic.write_text(self.out / REJECTED, as_lines(self.rejected.values()))
                    self.log(f"{commit.hash[:10]} is no task: {result}")
                    continue
                row, draft = result
                delete(image := draft.with_name(row["instance_id"]))
                draft.rename(image)
                self.tasks[commit.hash] = row
                atomic.write_text(self.out / BUILT, as_lines(self.tasks.values()))
                self.log(f"{commit.hash[:10]} is a task")
                if (wanted := wanted - 1) == 0:
                    return

    async def _attempt(self, commit: Commit) -> tuple[Row, Path] | str:
        """The row and its unfinished image, or the reason why there is none."""
        name = f"{self.history.name}-{commit.hash}"
        draft = draft_of(self.out / IMAGES / name)
        try:
            self._write_image(commit, draft)
            repository = Repository(
                self.task.sandbox, Image(draft), self.history.fix(commit), self.task.test_seconds.test
            )
            start = time.monotonic()
            after = _outcomes(await repository.test_true_fix(), "with the fix")
            if not any(outcome.status == "PASSED" for outcome in after.values()):
                raise _UnsoundError(f"no test passes with the fix. {_listed(list(after.values())[:1])}".strip())
            # Some bugs are endless loops, which need not be given the whole time limit.
            seconds = min(repository.test_seconds, round(10 + 10 * (time.monotonic() - start)))
            before = await replace(repository, test_seconds=seconds).test("")
            fixed = _fixed_tests(_outcomes(before, "before the fix"), after)
        except (_UnsoundError, WreckedError) as error:
            delete(draft)
            return str(error)
        row = {
            "instance_id": name,
            "repo": self.history.name,
            "base_commit": commit.parent,
            "problem_statement": f"{self.history.message(commit)}\n\nThese hidden tests fail now:\n{_listed(fixed)}",
            "expected_output_json": json.dumps({test: outcome.status for test, outcome in after.items()}),
            "patch": write_patch(repository.true_fix),
        }
        return rows.compact(row) | {"commit_hash": commit.hash}, draft

    def _write_image(self, commit: Commit, image: Path) -> None:
        self.history.export(commit.parent, image / WORKSPACE[1:])
        self.history.export(commit.hash, image / TESTS, commit.tests)
        modules = [f"./{module}" for module in commit.test_modules if (image / TESTS / module).exists()]
        if not modules:
            raise _UnsoundError("it only deletes tests")
        # A project's own options tend to need plugins, and to ask for more than these modules.
        pytest = f'"$PYTHON" -m pytest -o addopts= -p no:cacheprovider -q --tb=short {shlex.join(modules)}'
        (image / SCRIPT).write_text(f"cp -R --remove-destination {TESTS}/. . && rm -r {TESTS} && exec {pytest}\n")

    def _stored(self, name: str) -> dict[str, Row]:
        stored = list(read_rows(self.out / name)) if (self.out / name).exists() else []
        if foreign := [place for place, row in stored if "commit_hash" not in row]:
            raise EtudeError(f"{foreign[0]} was not written by `etude swe build`. Choose another --out.")
        return {row["commit_hash"]: row for _, row in stored}


def _outcomes(trial: Trial, when: str) -> dict[str, Outcome]:
    if trial.fault:
        raise _UnsoundError(f"{when}, {trial.fault}")
    return {outcome.test: outcome for outcome in read_summary(trial.summary)}


def _fixed_tests(before: Mapping[str, Outcome], after: Mapping[str, Outcome]) -> list[Outcome]:
    """The tests that the fix makes pass, with how they failed before it."""
    if before.keys() != after.keys():
        raise _UnsoundError("other tests run before the fix than after it")
    passed, passes = ({test for test in each if each[test].status == "PASSED"} for each in (before, after))
    if passed - passes:
        raise _UnsoundError("a test stops passing")
    if passed == passes:
        raise _UnsoundError("no test starts passing")
    return [before[test] for test in sorted(passes - passed)]


def _listed(outcomes: list[Outcome]) -> str:
    lines = [f"- {test}: {message or status}" for status, test, message in outcomes[:_FAILURES_SHOWN]]
    return "\n".join([*lines, f"- and {len(outcomes) - len(lines)} more"] if len(outcomes) > len(lines) else lines)
