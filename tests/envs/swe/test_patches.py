import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.envs.swe.patches import REGULAR, Change, admitted, read_patch, write_patch

HUNK = "@@ -1 +1 @@\n-a\n+b\n"


def test_what_git_writes_is_read_and_written_so_that_git_applies_it(tmp_path):
    def git(*arguments, **options):
        return subprocess.run(["git", *arguments], cwd=tmp_path, capture_output=True, check=True, **options).stdout

    before = {"a b/c b/d.py": b"1\n", 'é "q".py': b"caf\xe9\r\n\n", "gone": b"x\n", "end": b"-- a/x\nno newline"}
    after = {"a b/c b/d.py": b"2\n", 'é "q".py': b"th\xe9\r\n\n", "empty": b"", "end": b"diff --git a/x b/x\nnone"}
    git("init")
    (tmp_path / "a b/c b").mkdir(parents=True)
    for name, data in before.items():
        (tmp_path / name).write_bytes(data)
    git("add", "--all")
    base = git("write-tree").strip()
    for name, data in (after | {"binary": b"\0"}).items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "gone").unlink()
    (tmp_path / "link").symlink_to("/etc")
    git("add", "--all")
    changes = read_patch(git("diff", "--cached", "--no-renames", base).decode(errors="surrogateescape"))
    git("read-tree", "--reset", "-u", base)
    git("apply", input=write_patch(changes).encode(errors="surrogateescape"))
    left = [path for path in tmp_path.rglob("*") if ".git" not in path.parts and (path.is_symlink() or path.is_file())]
    assert {str(path.relative_to(tmp_path)): path.read_bytes() for path in left} == after


@pytest.mark.parametrize(
    "patch",
    [
        f"diff --git a/../x b/../x\n{HUNK}",
        f"diff --git a//etc/x b//etc/x\n{HUNK}",
        f'diff --git "a/\\056\\056/x" "b/\\056\\056/x"\n{HUNK}',
        "diff --git a/x b/conftest.py\nrename from x\nrename to conftest.py\n",
        f"diff --git a/x b/x\n{HUNK}--- a/conftest.py\n+++ b/conftest.py\n{HUNK}",
        "diff --git a/x b/x\n@@ -1,2 +1,2 @@\n-a\n",
    ],
)
def test_a_patch_that_leads_outside_or_hides_a_file_is_refused(patch):
    with pytest.raises(ValueError, match=r"outside|one file|hunk"):
        read_patch(patch)


def test_a_patch_that_git_could_not_be_sent_is_refused():
    with pytest.raises(ValueError, match="surrogates"):
        read_patch(f"diff --git a/x b/x\n{HUNK}".replace("+b", "+\ud800"))


def test_a_path_that_quoting_makes_long_is_read_back():
    changes = [Change("/".join(["é" * 100] * 10), REGULAR, REGULAR, HUNK.splitlines())]
    assert read_patch(write_patch(changes)) == changes


PIECES = [
    "diff --git a/x b/x",
    "@@ -1 +1 @@",
    "@@ -0,0 +1 @@",
    "-a",
    "+b",
    " c",
    "",
    "\\",
    "+++ b/y",
    "new mode 100755",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)))
def test_writing_keeps_what_was_read(lines):
    changes = []
    with suppress(ValueError):
        changes = read_patch("\n".join([PIECES[0], *lines]))
    assert read_patch(write_patch(changes)) == changes


def kept(paths, true_fix=()):
    changes, fix = ([Change(path, None, REGULAR, ()) for path in each] for each in (paths.split(), true_fix))
    return [change.path for change in admitted(changes, {"pkg", "packaging", "src", "src/lib"}, fix)]


def test_only_source_is_admitted():
    source = "pkg/new.py pkg/latest.py pkg/contest/a.py pkg/sub/__init__.py src/lib/a.py"
    assert kept(source) == source.split()
    assert not kept("conftest.py pkg/conftest.py pkg/tests/data.txt pkg/Tests/a.py pkg/test_a.py pkg/a_test.py")
    assert not kept("pkg/pytest.ini pkg/tox.ini pkg/setup.cfg pkg/pyproject.toml pkg/sitecustomize.py pkg/a.pth")
    assert not kept(".venv/a.py pkg/__pycache__/a pkg/a.egg-info/entry_points.txt r2e_tests/a run_tests.sh .git/config")
    assert not kept("pytest.py _pytest/a.py src/json.py packaging/__init__.py pkg/testing/asserts.py pkg/_testing.py")


def test_a_task_opens_the_helpers_that_its_fix_changes_and_never_a_test():
    fix = ["pkg/testing/asserts.py", "new.py", "conftest.py"]
    assert kept(" ".join([*fix, "pkg/testing/other.py"]), fix) == fix[:2]
