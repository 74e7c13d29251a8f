"""Against the package verifiers. It pins an older mcp and openai than the other tests use, so run these where
`etude[verifiers]` is installed. Its harness is a script whose dependencies uv installs on first use.
"""

import importlib.util
from pathlib import Path

import pytest

import etude
from etude.core.environment import Transcript
from etude.core.errors import EtudeError
from etude.tasks.problems import overlap
from etude.tasks.task import Task
from tests.rollout.scripted import play

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("verifiers"), reason="needs the extra etude[verifiers]")


@pytest.fixture(autouse=True)
def examples(program, monkeypatch):
    program("uv")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def doubling(**settings):
    return Task.parse({"name": "verifiers", "taskset": "own_taskset", **settings})


def test_the_tasks_are_split_and_the_reward_is_the_traces():
    task = doubling(env={"taskset": {"task": {"rewards": {"exact": {"weight": 0.5}}}}})
    train, test = task.problems("train"), task.problems("test")
    assert (len(train), len(test), overlap(train, test)) == (90, 10, [])
    for reply, reward in {test[0].row["data"]["answer"]: 0.5, "-1": 0}.items():
        rollout = play(task.environment(test[0]), [reply])
        assert (rollout.verdict.error, rollout.verdict.score) == (None, reward)
        assert rollout.extras[Transcript].prompt[-1]["content"] == test[0].prompt


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"taskset": "absent_taskset"}, "cannot load absent_taskset"),
        ({"env": {"agent": {"max_turn": 1}}}, "max_turn"),
        ({"env": {"agent": {"harness": {"id": "bash"}}}}, "say where: task.env.agent.runtime.type"),
        ({"env": {"id": "user_sim"}}, "Exactly one of the agents"),
    ],
)
def test_what_is_wrong_or_unsafe_is_refused_before_the_run(settings, message):
    with pytest.raises(EtudeError, match=message):
        doubling(**settings).check()


def test_a_task_that_acts_on_the_runtime_after_the_reply_must_be_told_where(monkeypatch):
    async def finalize(self, trace, runtime):
        pass

    monkeypatch.setattr("own_taskset.Double.finalize", finalize)
    with pytest.raises(EtudeError, match="say where"):
        doubling().check()


def test_a_run_trains_on_a_task_set(model, tmp_path):
    task = {"name": "verifiers", "taskset": "own_taskset", "take": 10}
    sizes = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "sampling": {"max_tokens": 2}}
    run = etude.train(model=model(), task=task, out=tmp_path / "run", quiet=True, **sizes)
    assert run.evals[-1]["problems"] == 1
    assert run.metrics[-1]["endings/max_tokens"] + run.metrics[-1].get("endings/stop", 0) == 1
