"""The plan for runs that resume, never sample, cannot be sharded, or span machines."""

import socket
from dataclasses import replace

import pytest

import etude
from benchmarks.fit_models import write_model
from etude.config.overrides import override
from etude.core.distributed import ProcessGroup
from etude.models.outline import outline
from etude.runs.run import RunFolder
from etude.training import planning, trainer
from etude.training.memory import GIB, Hardware
from etude.training.planning import TooLargeError, plan_memory
from etude.training.recipe import Recipe


def recipe_for(name, changes=()):
    return Recipe.resolve(override({"task": "arithmetic", "model": {"name": name}}, dict(changes)))


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    return outline(recipe_for(write_model(tmp_path_factory.mktemp("qwen"), "Qwen3-8B")).model)


@pytest.fixture
def plan(sizes, monkeypatch):
    def plan(gib, changes=(), processes=1, resumes=False, **other_sizes):
        monkeypatch.setattr(planning, "outline", lambda settings: replace(sizes, **other_sizes))
        return plan_memory(recipe_for("unread", changes), Hardware("gpu", gib * GIB, processes, 2), resumes=resumes)

    return plan


def test_a_resumed_run_is_not_refused_for_a_token_limit_that_it_cannot_lower(plan):
    generous = {"sampling.max_tokens": 32768}
    with pytest.raises(TooLargeError, match=r"sampling\.max_tokens="):
        plan(24, generous)
    assert not plan(24, generous, resumes=True).is_roomy
    with pytest.raises(TooLargeError, match="GiB for each process") as refusal:
        plan(12, generous, resumes=True)
    assert "quantise" not in str(refusal.value)


def test_the_plan_does_not_shard_a_model_that_must_stay_whole(plan):
    served = {"servers.addresses": ["http://127.0.0.1:1"], "sampling.max_tokens": 64}
    assert plan(19.5, served, 8).recipe.is_sharded
    assert not plan(19.5, served | {"blocks": "r1"}, 8).recipe.is_sharded
    assert not plan(10, served, 8, is_stored_quantised=True).recipe.is_sharded


def test_vllm_is_given_room_for_the_base_as_stored_and_for_a_whole_context(plan):
    def needed(changes):
        return plan(80, {"servers.vllm": True, "model.context": 8192, **changes}).phases()["sampling"]["vLLM"]

    assert needed({"model.quantise": True}) == needed({})
    assert needed({"model.context": False}) - needed({}) == pytest.approx((40960 - 8192) * 36 * 2 * 1024 * 2)
    with pytest.raises(TooLargeError, match=r"model\.context=320"):
        plan(41, {"servers.vllm": True, "sampling.max_tokens": 64}, context=2**17)


def test_a_run_that_never_samples_loads_no_sampler(model, tmp_path, monkeypatch):
    monkeypatch.delattr(trainer, "make_sampler")
    settings = {"objective": "sft", "eval": False, "steps": 2, "prompts_per_step": 1, "quiet": True}
    rows = [{"prompt": "one", "solution": "two", "answer": "two"}]
    run = etude.train(model=model(), rows=rows, out=tmp_path / "run", **settings)
    assert [step["grad_norm"] > 0 for step in run.metrics] == [True, True]


def test_a_machines_memory_is_shared_by_its_own_processes_only(model, tmp_path, monkeypatch):
    class TwoMachines(ProcessGroup):
        def gather(self, value):
            return [value, value, *["elsewhere" if value == socket.gethostname() else value] * 2]

    monkeypatch.setattr(planning, "device_memory", lambda device: (8 * GIB, 8 * GIB))
    recipe = recipe_for(model(), {"model.device": "cpu"})
    four = trainer.Trainer(recipe, RunFolder(tmp_path), TwoMachines(0, 4), quiet=True)
    assert four._plan_memory(recipe, "", (), resumes=False).estimate.hardware.room == 4 * GIB
