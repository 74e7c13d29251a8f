"""Reads an untrusted patch, and decides which of its changes may reach the tests.

git is never given the patch as it came. It gets new headers, written from the paths that were checked, and hunks whose
lines have been counted, so that no hunk can carry the header of another file.
"""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

REGULAR = "100644"
_FILE_MODES = {REGULAR, "100755", None}
_OLD_NAME = re.compile(r'a/(.+)|"a/(.+)"')
_HUNK = re.compile(r"@@ -\d{1,9}(?:,(\d{1,9}))? \+\d{1,9}(?:,(\d{1,9}))? @@")
_NO_NEWLINE = "\\ No newline at end of file"

_TEST = re.compile(r"(?:^|/)(?:(?i:tests?|r2e_tests)/|(?:test_[^/]*|[^/]*_test|tests|conftest)\.py$)")
_RUNNER = re.compile(
    r"(?:^|/)(?:\.?pytest\.(?:ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|run_tests\.sh|(?:site|user)customize(?:\.py)?"
    r"|\.venv|\.git|__pycache__|[^/]*\.(?:pth|pyc|egg-link|egg-info|dist-info))(?:/|$)"
)
_TEST_HELPER = re.compile(r"(?:^|/)_?test(?:ing|_?utils?|_?helpers?)(?:/|\.py$)")


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    old_mode: str | None
    """None for a new file."""
    new_mode: str | None
    """None for a deleted one."""
    hunks: Sequence[str]
    """Their lines, headers included."""

    @property
    def size(self) -> int:
        return sum(line[0] in "+-" for line in self.hunks)


def read_patch(patch: str) -> list[Change]:
    """The changes to text files in the output of `git diff --no-renames`. Links and binary files are left out.

    Raises `ValueError` if it is malformed or a path leads outside the repository.
    """
    _bytes(patch)  # A surrogate that stands for no byte could not be sent to git.
    changes = []
    for section in f"\n{patch}".removesuffix("\n").split("\ndiff --git ")[1:]:
        header, *lines = section.split("\n")
        first = next((number for number, line in enumerate(lines) if line.startswith("@@")), len(lines))
        path, (old, new) = _path(header), _modes(lines[:first])
        is_binary = any(line.startswith(("Binary files", "GIT binary")) for line in lines[:first])
        if {old, new} <= _FILE_MODES and not is_binary and (lines[first:] or old != new):
            changes.append(Change(path, old, new, list(_counted(lines[first:], path))))
    return changes


def write_patch(changes: Iterable[Change]) -> str:
    lines = []
    for change in changes:
        old, new = _quoted(f"a/{change.path}"), _quoted(f"b/{change.path}")
        lines.append(f"diff --git {old} {new}")
        if change.old_mode is None:
            lines.append(f"new file mode {change.new_mode}")
        elif change.new_mode is None:
            lines.append(f"deleted file mode {change.old_mode}")
        else:  # Given a file's mode, git refuses to patch a link.
            lines += [f"old mode {change.old_mode}", f"new mode {change.new_mode}"]
        if change.hunks:
            lines += [
                f"--- {old if change.old_mode else '/dev/null'}",
                f"+++ {new if change.new_mode else '/dev/null'}",
            ]
        lines += change.hunks
    return "".join(f"{line}\n" for line in lines)


def is_test(path: str) -> bool:
    return bool(_TEST.search(path))


def is_source(path: str) -> bool:
    """Whether the file is neither a test nor one that tells Python or pytest how to run."""
    return not (is_test(path) or _RUNNER.search(path))


def admitted(changes: Iterable[Change], present: Collection[str], true_fix: Iterable[Change]) -> list[Change]:
    """The changes that are graded. `present` names what is at the top of the repository and of its src folder.

    Helpers of tests, and new names at the top that could shadow a module, are open only to a task that is about them.
    """
    needed = {change.path for change in true_fix}

    def is_suspect(change: Change) -> bool:
        top = "src/" if change.path.startswith("src/") else ""
        name, _, rest = change.path.removeprefix(top).partition("/")
        is_new_name = change.old_mode is None and (top + name not in present or rest == "__init__.py")
        return is_new_name or bool(_TEST_HELPER.search(change.path))

    return [each for each in changes if is_source(each.path) and (each.path in needed or not is_suspect(each))]


def _path(header: str) -> str:
    old = header[: len(header) // 2]
    if not (names := _OLD_NAME.fullmatch(old)) or header != f"{old} {old.replace('a/', 'b/', 1)}":
        raise ValueError(
            f"the header {header!r:.80} does not name one file. Make patches with `git diff --no-renames`."
        )
    path = names[1] or codecs.escape_decode(_bytes(names[2]))[0].decode(errors="surrogateescape")
    if "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"the path {path!r:.80} leads outside the repository.")
    return path


def _modes(lines: Iterable[str]) -> tuple[str | None, str | None]:
    old = new = REGULAR
    for line in lines:
        match line.split():
            case ["new", "file", "mode", mode]:
                return None, mode
            case ["deleted", "file", "mode", mode]:
                return mode, None
            case ["old", "mode", mode]:
                old = mode
            case ["new", "mode", mode]:
                new = mode
            case ["index", _, mode]:
                old = new = mode
    return old, new


def _counted(lines: Iterable[str], path: str) -> Iterator[str]:
    old = new = 0
    for line in lines:
        if line.startswith("\\"):
            yield _NO_NEWLINE
        elif old == new == 0 and (hunk := _HUNK.match(line)):
            old, new = int(hunk[1] or 1), int(hunk[2] or 1)
            yield hunk[0]
        elif line or old or new:
            line = line or " "
            old, new = old - (line[0] in " -"), new - (line[0] in " +")
            if line[0] not in " +-" or min(old, new) < 0:
                raise ValueError(f"a hunk of {path!r:.80} has more lines than its header says.")
            yield line
    if old or new:
        raise ValueError(f"a hunk of {path!r:.80} is cut short.")


def _quoted(path: str) -> str:
    plain = re.sub(rb"[^\w./+@-]", lambda byte: b"\\%03o" % byte[0][0], _bytes(path)).decode()
    return path if plain == path else f'"{plain}"'


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
