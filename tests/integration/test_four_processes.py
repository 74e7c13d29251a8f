"""Four real processes on gloo against one, with sharding, replicas, and tensor and expert parallelism."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import etude
from etude import EtudeError
from etude.training.exporting import export
from tests import tiny
from tests.distributed import jobs
from tests.distributed.comparing import assert_same, tensors

MODEL = {"lora": False, "freeze_router": True, "activation_checkpointing": True}
SETTINGS = {"micro_batch_tokens": 80}
DIVIDED = {"parallel": {"tensor": 2, "experts": 2}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """As in the real model, some weights have fewer rows than slices: the linear heads' gates."""
    return tiny.save_model(tmp_path_factory.mktemp("base"), "qwen3_5_moe_text", linear_num_value_heads=2)


@pytest.fixture(scope="module")
def job(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def job(name, dtype="float32", **changes):
        table = {"name": base, "dtype": dtype, **MODEL}
        return partial(jobs.train, folder / name, table, **SETTINGS | changes)

    job("one")()
    jobs.run_in(
        4,
        job("four", **DIVIDED, steps=1),
        partial(jobs.copy, folder / "four", folder / "then-replicas", folder / "then-one", folder / "first-step"),
        job("four", **DIVIDED),
        job("then-replicas", parallel={"replicas": 2, "experts": 2}),
        partial(jobs.watch_precision, job("mixed", "bfloat16", **DIVIDED, steps=1, eval=False), folder / "dtypes"),
    )
    job.folder = folder
    return job


def test_gradients_and_weights_equal_those_of_one_process(job):
    assert_same(etude.Run(job.folder / "four"), job("one")())


def test_a_checkpoint_resumes_at_another_size_and_layout(job):
    assert_same(etude.Run(job.folder / "then-replicas"), job("one")())
    assert_same(job("then-one")(), job("one")())


def test_layers_and_experts_compute_in_bfloat16_and_train_in_float32(job):
    assert json.loads((job.folder / "dtypes").read_text()) == {
        "Qwen3_5MoeExperts": ["torch.bfloat16"],
        "Qwen3_5MoeGatedDeltaNet": ["torch.bfloat16"],
        "Qwen3_5MoeTopKRouter": ["torch.float32"],
        "gradients": ["torch.float32"],
    }
    mixed = etude.Run(job.folder / "mixed")
    assert {tensor.dtype for tensor in tensors(mixed).values()} == {torch.float32}
    assert mixed.metrics[0]["grad_norm"] > 0
    assert mixed.metrics[0]["sampler_gap"] < 0.1


def test_export_joins_the_shards_in_the_layout_that_the_model_came_in(job, base, tmp_path):
    for name in ("four", "one"):
        export(job.folder / name, tmp_path / name, checkpoint=None, dtype="float32", adapter=False)
    joined, alone = (load_file(tmp_path / name / "model.safetensors") for name in ("four", "one"))
    assert joined.keys() == load_file(f"{base}/model.safetensors").keys()
    torch.testing.assert_close(joined, alone, rtol=1e-3, atol=1e-5)
    files = [{file.name for file in (tmp_path / name).iterdir()} for name in ("four", "one")]
    assert files[0] == files[1]
    assert (tmp_path / "four/config.json").read_text() == (tmp_path / "one/config.json").read_text()


def test_shards_are_evaluated_and_trained_on_as_they_are(job, tmp_path):
    four, one = (jobs.evaluate(tmp_path / name, job.folder / name).attempts() for name in ("four", "one"))
    assert [each["completion"] for each in four] == [each["completion"] for each in one]
    later = jobs.train(tmp_path / "later", {"name": str(job.folder / "four")}, steps=1, eval=False)
    export(later.path, tmp_path / "merged", checkpoint=None, dtype="bfloat16", adapter=False)
    assert (tmp_path / "merged/model.safetensors").exists()


def test_a_lost_shard_of_the_weights_is_not_taken_for_zeros(job, tmp_path):
    min((job.folder / "first-step/checkpoints/step-000001").glob("shard-*")).unlink()
    with pytest.raises(EtudeError, match="missing"):
        jobs.evaluate(tmp_path / "evaluation", job.folder / "first-step")
    with pytest.raises(EtudeError, match="missing"):
        export(job.folder / "first-step", tmp_path / "joined", checkpoint=None, dtype="float32", adapter=False)
