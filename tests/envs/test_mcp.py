import contextlib
import shlex
import sys

import pytest

from etude.core.environment import Call, Reply, Transcript
from etude.core.errors import EtudeError
from etude.core.records import Finish
from etude.tasks.task import Task
from tests.envs import mcp_server
from tests.rollout.scripted import play
from tests.servers import served_app

COMMAND = shlex.join([sys.executable, mcp_server.__file__])


def agent(mcp, **settings):
    return Task.parse({"name": "agent", "train": [{"prompt": "Add.", "answer": 5}], "mcp": mcp, **settings})


def episode(task, *calls):
    replies = [*(Reply("", [Call(name, arguments)]) for name, arguments in calls), "\\boxed{5}"]
    rollout = play(task.environment(task.problems("train")[0]), replies)
    return rollout, [own["content"] for own in rollout.extras[Transcript].messages if own["role"] == "tool"]


@contextlib.contextmanager
def served(token):
    app = mcp_server.server.streamable_http_app()

    async def guarded(scope, receive, send):
        assert scope["type"] != "http" or (b"authorization", f"Bearer {token}".encode()) in scope["headers"]
        await app(scope, receive, send)

    with served_app(guarded) as address:
        yield f"{address}/mcp"


def test_a_command_serves_one_episode_and_gets_only_the_variables_named(monkeypatch):
    monkeypatch.setenv("SHOP_SHOWN", "1")
    monkeypatch.setenv("SHOP_HIDDEN", "1")
    task = agent({"command": COMMAND, "variables": "SHOP_SHOWN"})
    rollout, results = episode(task, ("add", {"amount": 2}), ("add", {"amount": 3}), ("variables", {}))
    assert (results, rollout.verdict.correct) == (["2", "5", "SHOP_SHOWN"], True)

    rollout, results = episode(task, ("add", {"amount": 1}), ("leave", {}))
    assert (results, rollout.finish) == (["1"], Finish.CRASHED)
    assert "went away" in rollout.verdict.error


def test_the_tools_at_an_address_stand_beside_functions_and_their_errors_are_shown(monkeypatch):
    def double(number: int) -> int:
        """Doubles."""
        return 2 * number

    monkeypatch.setenv("SHOP_TOKEN", "sesame")
    with served("sesame") as url:
        task = agent({"url": url, "key_variable": "SHOP_TOKEN"}, tools=[double])
        task.check()
        calls = [("add", {"amount": -1}), ("add", {"amount": "x"}), ("add", {"amount": 4}), ("double", {"number": 3})]
        rollout, results = episode(task, *calls)
    assert "negative" in results[0]
    assert "amount" in results[1]
    assert (results[2:], rollout.verdict.correct) == (["4", "6"], True)
    assert rollout.extras[Transcript].tools["add"].failures == 2

    rollout, _ = episode(task)  # The server is gone.
    assert rollout.finish is Finish.CRASHED
    assert "task.mcp: the server failed" in rollout.verdict.error


@pytest.mark.parametrize(
    ("mcp", "message"),
    [
        ("/no/such/server", "FileNotFoundError"),
        ("true", "the server failed"),
        ({"command": "true", "variables": "SHOP_UNSET"}, "SHOP_UNSET, which is not set"),
        ({}, "either a command or a url"),
    ],
)
def test_a_server_that_cannot_start_is_refused_before_the_run(mcp, message):
    with pytest.raises(EtudeError, match=message):
        agent(mcp).check()
