"""Compares a run of several processes with the same run of one."""

import pytest
import torch

from etude.models.shards import ShardReader
from tests import tiny


def tensors(run):
    """The last weights, and Adam's moments, of which the first is a sum of the gradients."""
    last = max((run.path / "checkpoints").iterdir())
    moments = {name: stored[...] for name, stored in ShardReader(last / "optimizer").tensors().items()}
    lora = (last / "adapter_config.json").exists()
    return dict(tiny.policy(str(last), lora=lora).network.module.state_dict()) | moments


def assert_same(run, alone):
    assert all(step["grad_norm"] > 0 for step in alone.metrics)
    for ours, theirs in zip(run.metrics, alone.metrics, strict=True):
        assert [key for key in ours if ours[key] is None] == [key for key in theirs if theirs[key] is None]
        untimed = [key for key in theirs if "second" not in key and theirs[key] is not None]
        assert [ours[key] for key in untimed] == pytest.approx([theirs[key] for key in untimed], rel=1e-3, abs=1e-5)
    assert [run.evals[0], run.evals[-1]] == [alone.evals[0], alone.evals[-1]]
    assert run.evals[-1]["problems"] == 7
    torch.testing.assert_close(tensors(run), tensors(alone), rtol=1e-3, atol=1e-5)
