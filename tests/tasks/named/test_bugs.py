import os
import uuid

import psutil
import pytest

from etude.core.environment import Call, Transcript
from etude.tasks.named.bugs import OPERATIONS, TEMPLATES, Bugs
from etude.tasks.problems import overlap
from tests.envs.swe.scripted import bash, play, seen
from tests.sandbox.fixtures import bubblewrap, eventually, processes_named  # noqa: F401

needs_sandbox = pytest.mark.usefixtures("bubblewrap")


@pytest.fixture(scope="module")
def task():
    return Bugs(generate={"train": 400, "test": 200})


def calls_in(transcript):
    return [Call(**call["function"]) for message in transcript for call in message.get("tool_calls", ())]


def shape(row):
    return row["source"].replace(row["wrong"], "?").translate(str.maketrans("xmpuiynqvj", "aaaaabbbbb"))


def test_no_held_out_template_is_trained_on(task):
    train, test = ({shape(problem.row) for problem in task.problems(split)} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (len(TEMPLATES["train"]), len(TEMPLATES["test"]), set())


def test_a_held_out_problem_overlaps_only_if_its_file_is_trained_on_too(task):
    train, test = task.problems("train"), task.problems("test")
    assert {problem.prompt for problem in test} <= {problem.prompt for problem in train}
    assert overlap(train, test) == []
    assert overlap(Bugs(train=[test[3].row]).problems("train"), test) == [test[3].id]


def test_every_template_computes_its_operator_and_holds_no_other():
    for template in (*TEMPLATES["train"], *TEMPLATES["test"]):
        for symbol, (operation, _) in OPERATIONS.items():
            source, scope = template.format(a="x", b="y", op=symbol), {}
            exec(source, scope)
            assert scope["f"](17, 5) == operation(17, 5)
            assert [character for character in source if character in OPERATIONS] == [symbol]


@needs_sandbox
@pytest.mark.parametrize("wrong", OPERATIONS)
def test_a_transcript_is_what_really_happens_and_scores_1(task, wrong):
    problem = next(problem for problem in task.problems("test") if problem.row["wrong"] == wrong)
    transcript = task.transcript(problem)
    rollout = play(task, problem, *calls_in(transcript))
    assert rollout.extra(Transcript).messages == transcript
    assert rollout.verdict.correct


@needs_sandbox
@pytest.mark.parametrize(
    "command", [":", "rm f.py", "echo 'import os; os._exit(0)' >f.py", "rm f.py; mkfifo f.py", "kill -9 -1 $$"]
)
def test_what_repairs_nothing_scores_0(task, command):
    verdict = play(task, task.problems("test")[0], bash(command)).verdict
    assert (verdict.correct, verdict.error) == (False, None)


@needs_sandbox
def test_only_the_right_operator_passes(task):
    source = "f = lambda a, b: a {} b"
    passed = {
        (own, right)
        for own in OPERATIONS
        for right in OPERATIONS
        if task.grade(source.format(own), {"right": right}).correct
    }
    assert passed == {(symbol, symbol) for symbol in OPERATIONS}


def test_guesses_are_right_only_by_chance(task):
    guessing = task.model_copy(update={"guesses": 1.0})
    right = [guessing.transcript(problem) == task.transcript(problem) for problem in task.problems("train")]
    assert sum(right) / len(right) == pytest.approx(0.2, abs=0.06)


@pytest.mark.usefixtures("bubblewrap")
def test_a_policy_that_kills_its_sandbox_scores_0():
    task = Bugs(generate={"train": 1})
    (problem,) = task.problems("train")
    # Past this limit, the kernel ends the sandbox's first process with SIGKILL, as a kill from outside would.
    limit = "import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))"
    busy = bash(": " + "x" * 100_000)
    rollout = play(task, problem, bash(f'"$PYTHON" -c "{limit}"'), busy, busy)
    assert (rollout.verdict.score, rollout.verdict.error) == (0, None)
    assert len(seen(rollout)) < 3


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize("repairs", [True, False])
def test_an_episode_whose_sandbox_is_killed_once_goes_on_in_another(repairs):
    task, word = Bugs(generate={"train": 1}), f"etude-test-{uuid.uuid4()}"
    (problem,) = task.problems("train")
    work = calls_in(task.transcript(problem))[:-1] if repairs else []

    def kill():
        eventually(lambda: processes_named(word))
        bubblewraps = [each for each in psutil.Process(*processes_named(word)).parents() if each.ppid() == os.getpid()]
        bubblewraps[0].children()[0].kill()
        return bash("cat /tmp/note")

    rollout = play(task, problem, *work, bash(f"echo kept > /tmp/note; (exec -a {word} sleep 100) &"), kill)
    assert (rollout.verdict.correct, rollout.verdict.error) == (repairs, None)
    assert "kept" in seen(rollout)[-1]
