"""The real clients, offline. Nothing here reaches a service."""

import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2

import etude
from etude.report import trackers


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def train(recipe, **settings):
    return etude.train(recipe, out=recipe.parent / "run", **{"steps": 2, "checkpoint_every": 100} | settings)


def wandb_records(file):
    """Its log is in LevelDB's format: after a header, blocks of 32 KiB that hold records or their fragments."""
    data, place, whole = file.read_bytes(), 7, b""
    while place < len(data):
        if (left := -place % 32768) < 7:
            place += left
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        whole += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(whole)
            whole = b""


def test_tensorboard_gets_every_step_once_even_if_it_is_turned_on_late(recipe):
    train(recipe)
    train(recipe, steps=3, trackers={"tensorboard": True})
    run = train(recipe, steps=4, trackers={"tensorboard": True})
    events = EventAccumulator(str(run.path / "trackers/tensorboard")).Reload()
    for tag, records, key in (
        ("train/reward", run.metrics, "reward"),
        ("rewards/vowels", run.metrics, "rewards/vowels"),
        ("eval/custom/score", run.evals, "score"),
        ("eval/custom/rewards/vowels", run.evals, "rewards/vowels"),
    ):
        sent = [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]
        assert sent == [(record["step"], pytest.approx(record[key])) for record in records]


def test_wandb_gets_the_recipe_and_the_figures_but_no_rollout(recipe, capsys):
    run = train(recipe, task={"correct_at": 1}, trackers={"wandb": {"project": "trial", "tags": ["tiny"]}})
    (file,) = run.path.glob("trackers/wandb/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    opening = next(record.run for record in records if record.HasField("run"))
    assert (opening.project, opening.display_name, list(opening.tags)) == ("trial", "run", ["tiny"])
    assert {item.key: item.value_json for item in opening.config.update}["group_size"] == "8"
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in own.history.item} for own in records
    ]
    assert [(row["step"], row["train/reward"]) for row in rows if "train/reward" in row] == [
        (step["step"], step["reward"]) for step in run.metrics
    ]
    assert [row["step"] for row in rows if "eval/custom/pass@1" in row] == [0, 2]
    assert b"say 1" not in file.read_bytes()
    assert "Weights & Biases: offline" in capsys.readouterr().err


@pytest.mark.parametrize("client", ["raise ConnectionError", "import os; os.abort()", "import time; time.sleep(60)"])
def test_a_client_that_raises_crashes_or_hangs_does_not_stop_the_run(recipe, monkeypatch, capsys, client):
    (recipe.parent / "site").mkdir()
    (recipe.parent / "site/wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(recipe.parent / "site"), prepend=":")
    monkeypatch.chdir(recipe.parent)
    if "sleep" in client:
        monkeypatch.setattr(trackers, "PATIENCE", 0.5)
    assert len(train(recipe, trackers={"wandb": True}).metrics) == 2
    assert "wandb stopped, which does not affect the run" in capsys.readouterr().err


def test_a_missing_client_names_its_extra(recipe, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert len(train(recipe, trackers={"tensorboard": True}).metrics) == 2
    assert "pip install 'etude[tensorboard]'" in capsys.readouterr().err
