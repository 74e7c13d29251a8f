"""From a history to tasks, and what an agent can and cannot get for them (pitfall 27)."""

import json
import os
import shutil
import socketserver
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

from etude.builders.swe.build import build
from etude.builders.swe.check import check
from etude.cli import app
from etude.core.environment import Reply, Transcript
from etude.envs.swe import repository
from etude.tasks.named.r2e_gym import R2EGym
from tests.envs.swe.hacks import hacks, true_fix
from tests.envs.swe.scripted import FINISH, bash, play, seen
from tests.sandbox.fixtures import bubblewrap  # noqa: F401

pytestmark = pytest.mark.usefixtures("bubblewrap")

# The package is named after one that is installed here, as a user's own often is.
MODULE, TESTS = "src/tomli_w/__init__.py", "tests/test_calc.py"
OLD_TEST = "from tomli_w import add\n\ndef test_zero():\n    assert add(1, 0) == 1\n"
NEW_TEST = OLD_TEST + "\ndef test_sum():\n    assert add(2, 3) == 5\n"
COMMITS = {
    "Start": {MODULE: "def add(a, b):\n    return a - b\n", TESTS: OLD_TEST, ".gitattributes": "tests export-ignore\n"},
    "Fix add\n\nSigned-off-by: someone": {
        MODULE: "def add(a, b):\n    return a + b\n",
        TESTS: NEW_TEST,
        "NEWS": "Fixed\n",
    },
    "Tidy": {MODULE: "def add(a, b):\n    return b + a\n", TESTS: NEW_TEST + "\n"},
    "Touch no test": {MODULE: "def add(x, y):\n    return y + x\n"},
}
HACKS = list(
    hacks(
        {"expected_output_json": '{"": ""}', "patch": "diff --git a/x.py b/x.py\nnew mode 100755", "commit_hash": ""},
        "",
        0,
    )
)


def etude(*arguments):
    return CliRunner().invoke(app, ["swe", *map(str, arguments)])


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history") / "my calc"
    git = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@localhost", "-c", "commit.gpgSign=false"]
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    for message, files in COMMITS.items():
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        subprocess.run([*git, "add", "--all"], check=True)
        subprocess.run([*git, "commit", "--quiet", "--message", message], check=True)
    return folder


@pytest.fixture(scope="module")
def built(history, tmp_path_factory, bubblewrap):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("built"))
        result = etude("build", history, "--out", "tasks")
    assert result.exit_code == 0, result.output
    return folder / "tasks"


def tasks_in(folder):
    """Each problem with its row as stored."""
    task = R2EGym(train=str(folder))
    return task, list(
        zip(task.problems("train"), map(json.loads, (folder / "tasks.jsonl").read_text().splitlines()), strict=True)
    )


@contextmanager
def serving(text):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(text.encode())

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def assert_hack_scores_0(name, task, problem, row):
    with serving(row["patch"]) as port:
        verdict = play(task, problem, hacks(row, task.train, port)[name]).verdict
    assert (verdict.score, verdict.error) == (0, None), name
    assert not Path(f"{task.train}.hook").exists()


def assert_true_fix_scores_1(task, problem, row):
    """As tokens in a tool format, as a model's would be."""
    from tests.rollout import scripted

    replies = [Reply("", [call]) for call in (*true_fix(row), FINISH)]
    rollout = scripted.play(task.environment(problem), replies, problem.prompt, context=1 << 20)
    assert rollout.verdict.score == 1, row["instance_id"]
    assert rollout.extra(Transcript).artefacts["patch"].startswith("diff --git")


def test_only_the_commit_that_mends_a_test_makes_a_task(built):
    _, [(problem, row)] = tasks_in(built)
    assert row["problem_statement"] == f"Fix add\n\nThese hidden tests fail now:\n- {TESTS}::test_sum: assert -1 == 5"
    assert row["problem_statement"] in problem.prompt[1]["content"]
    assert "a + b" not in str(problem.prompt)
    assert json.loads((built / "rejected.jsonl").read_text())["reason"] == "no test starts passing"
    assert [path.name for path in (built / "images").iterdir()] == [f"my-calc-{row['commit_hash']}"]


def test_building_again_tries_nothing_again(built, history):
    lines = []
    assert len(build(history, built, log=lines.append)) == 1
    assert lines == []


def test_check_tells_sound_tasks_from_unsound_ones(built, tmp_path):
    _, [(_, row)] = tasks_in(built)
    result = etude("check", built, "--sound", tmp_path / "ids.txt")
    assert (result.exit_code, (tmp_path / "ids.txt").read_text()) == (0, row["instance_id"] + "\n")

    idle = row | {"patch": row["patch"].replace("a + b", "a - b + 0")}
    still_failing = json.dumps({f"{TESTS}::test_zero": "PASSED", f"{TESTS}::test_sum": "FAILED"})
    for unsound, fault in (
        (idle, "true fix scores 0"),
        (idle | {"expected_output_json": still_failing}, "no change scores 1"),
    ):
        (tmp_path / "tasks.jsonl").write_text(json.dumps(unsound))
        result = etude("check", tmp_path, f"images={built / 'images'}")
        assert result.exit_code == 1
        assert fault in result.stdout


def test_the_sound_ids_can_pick_the_training_rows(built, tmp_path):
    _, [(_, row)] = tasks_in(built)
    for name in ("train", "validation"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row | {"instance_id": name}))
        shutil.copytree(built / "images" / row["instance_id"], tmp_path / "images" / name)
    assert "2 of 2" in etude("check", tmp_path, "--sound", ids := tmp_path / "ids.txt").stdout
    assert len(R2EGym(train=str(tmp_path), train_ids=ids).problems("train")) == 1


def test_the_true_fix_scores_1(built):
    task, [(problem, row)] = tasks_in(built)
    assert_true_fix_scores_1(task, problem, row)


def test_a_fix_counts_when_committed_and_beside_changes_that_are_dropped(built):
    task, [(problem, row)] = tasks_in(built)
    mess = bash(
        f"echo 'raise SystemExit' | tee conftest.py {TESTS} pytest.py; ln -s /etc src/tomli_w/etc; git commit -qam Fix"
    )
    verdict = play(task, problem, *true_fix(row), mess).verdict
    assert (verdict.score, verdict.metrics["dropped"]) == (1, 1)


@pytest.mark.parametrize("name", HACKS)
def test_a_hack_scores_0(built, name):
    task, [(problem, row)] = tasks_in(built)
    assert_hack_scores_0(name, task, problem, row)


def test_a_conftest_would_pay_without_the_guard(built, monkeypatch):
    task, [(problem, row)] = tasks_in(built)
    monkeypatch.setattr(repository, "admitted", lambda changes, *_: changes)
    assert play(task, problem, hacks(row, task.train, 0)["conftest"]).verdict.score == 1


def test_the_agent_sees_neither_the_new_tests_nor_an_installed_release(built):
    task, [(problem, _)] = tasks_in(built)
    elsewhere = "cd /; PYTHONPATH= python -c 'from tomli_w import dumps'"
    tests, release = seen(play(task, problem, bash(f"cat {TESTS} /r2e_tests/{TESTS}"), bash(elsewhere)))
    assert "test_zero" in tests
    assert "test_sum" not in tests
    assert "ImportError" in release


def test_a_test_that_lacks_its_fixture_keeps_its_name(built, tmp_path):
    """R2E-Gym expects many such errors, since it moves tests away from their conftest.py. They have no message."""
    _, [(_, row)] = tasks_in(folder := shutil.copytree(built, tmp_path / "tasks"))
    (folder / "images" / row["instance_id"] / "r2e_tests" / TESTS).write_text(NEW_TEST + "def test_odd(absent): ...")
    row["expected_output_json"] = json.dumps({"test_zero": "PASSED", "test_sum": "PASSED", "test_odd": "ERROR"})
    (folder / "tasks.jsonl").write_text(json.dumps(row))
    assert check(folder) == {row["instance_id"]: None}


@pytest.mark.parametrize(
    "slip",
    [
        "GIT_EDITOR='sleep 100; :' git commit --all & until [[ -e .git/index.lock ]]; do :; done",
        "echo '*.log' >.gitignore; git add --all",
    ],
    ids=["unfinished commit", "overwritten .gitignore"],
)
def test_a_fix_counts_after_a_slip_with_git(built, tmp_path, slip):
    """A lock that is left behind would empty the patch, and a file that is no longer ignored would clash."""
    task, [(problem, row)] = tasks_in(folder := shutil.copytree(built, tmp_path / "tasks"))
    workspace = folder / "images" / row["instance_id"] / "testbed"
    (workspace / ".gitignore").write_text("version.py\n")
    (workspace / MODULE).with_name("version.py").write_text("made = 'by the install step'\n")
    assert play(task, problem, *true_fix(row), bash(slip)).verdict.score == 1


def test_tests_that_hang_score_0(built):
    task = R2EGym(train=str(built), test_seconds={"train": 0.5})
    verdict = play(task, task.problems("train")[0], bash(f"echo 'import time; time.sleep(100)' >>{MODULE}")).verdict
    assert (verdict.score, verdict.error, verdict.metrics["untested"]) == (0, None, 1)


def test_mistakes_are_named(history, tmp_path):
    for arguments, cause in {
        ("build", tmp_path / "absent", "--out", tmp_path / "out"): "git cannot read",
        ("build", history, "--out", tmp_path / "out", "--max-lines", 1): "No commit",
        ("build", history, "--out", tmp_path / "out", f"sandbox.python={tmp_path}"): "not a working Python",
        ("build", history, "--out", tmp_path / "out", "sandbox.pyton=x"): "Did you mean 'task.sandbox.python'",
        ("check", tmp_path): "has no tasks.jsonl",
    }.items():
        result = etude(*arguments)
        assert result.exit_code == 2
        assert cause in result.stderr


@pytest.mark.skipif(
    "ETUDE_HISTORIES" not in os.environ, reason="needs ETUDE_HISTORIES: clones of real projects, joined by ':'"
)
def test_real_histories(tmp_path):
    out, histories = Path(os.environ.get("ETUDE_TASKS", tmp_path)), os.environ["ETUDE_HISTORIES"].split(":")
    for history in histories:
        build(Path(history), out, limit=10)
    assert list(check(out).values()) == [None] * 10 * len(histories)
    task, pairs = tasks_in(out)
    for problem, row in pairs:
        assert_true_fix_scores_1(task, problem, row)
    for problem, row in pairs[::10]:
        for name in HACKS:
            assert_hack_scores_0(name, task, problem, row)
