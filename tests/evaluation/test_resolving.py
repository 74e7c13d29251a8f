from types import SimpleNamespace

import pytest

from etude.config.recipes import override
from etude.core.errors import EtudeError
from etude.evaluation.resolving import stored_task, training_rows
from etude.tasks.named.verifiers import VerifiersTaskset
from etude.tasks.task import Task

ROWS = {"train": "rows.jsonl"}


def run_of(task):
    return SimpleNamespace(path="run", config=lambda: {"task": Task.parse(task).to_table()})


@pytest.mark.parametrize(
    ("task", "key", "value"),
    [
        ({"name": "agent", **ROWS}, "mcp.command", "python server.py"),
        ({"name": "verifiers"}, "taskset", "theirs"),
        ({"name": "openenv"}, "url", "http://127.0.0.1:1"),
    ],
)
def test_a_program_or_server_is_never_taken_from_a_run(task, key, value):
    whole = override(task, {key: value})
    run = run_of(whole)
    with pytest.raises(EtudeError, match=f"task.{key}"):
        stored_task(run, {})
    assert Task.parse(stored_task(run, {key: value})) == Task.parse(whole)


def test_a_runs_task_set_is_not_imported_to_find_its_training_rows(monkeypatch):
    monkeypatch.setattr(VerifiersTaskset, "problems", lambda *_: pytest.fail("It was read."))
    assert training_rows(run_of({"name": "verifiers", "taskset": "theirs"}), []) is None
