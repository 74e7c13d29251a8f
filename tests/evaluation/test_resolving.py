import json
from types import SimpleNamespace

import pytest

from etude.config.overrides import override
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


@pytest.mark.parametrize("key", ["mcp", "tools", "world"])
@pytest.mark.parametrize("label", [None, "verifier"])
def test_no_program_of_a_run_is_started_to_find_its_training_rows(key, label, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "1 + 1?", "answer": 2}))
    (code := tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    task = {"name": "agent", "train": str(rows), key: f"touch {tmp_path}/ran" if key == "mcp" else f"{code}:theirs"}
    assert training_rows(run_of({"name": "mix", "tasks": {label: task}} if label else task), []) is None
    assert not (tmp_path / "ran").exists()


def test_a_run_on_reasoning_gym_needs_no_setting_given_again():
    task = {"name": "reasoning_gym", "dataset": [{"name": "chain_sum", "config": {"max_terms": 3}}, "gcd"]}
    assert Task.parse(stored_task(run_of(task), {})) == Task.parse(task)


@pytest.mark.parametrize(
    "server", [{"url": "http://me:made-up@127.0.0.1:1"}, {"url": "http://127.0.0.1:1", "key_variable": "sk-made-up"}]
)
def test_a_key_is_refused_where_a_run_would_store_it(server):
    for task in ({"name": "openenv", **server}, {"name": "agent", **ROWS, "mcp": server}):
        with pytest.raises(EtudeError, match=r"no password|not the key itself"):
            Task.parse(task)
