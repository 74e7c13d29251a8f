"""Whole runs on the device: sampling, training, saving, and resuming there or on a CPU."""

import zlib

import pytest
import torch
from safetensors.torch import load_file

import etude
from etude.core.errors import EtudeError
from etude.inference.model_runner import ModelRunner
from tests.gpu import emulated

ROWS = [{"prompt": f"say {number}"} for number in range(6)]
COMMON = {"prompts_per_step": 2, "group_size": 3, "eval": False, "quiet": True, "optimizer": {"lr": 1e-3}}


def scattered(completion, row):
    return zlib.crc32(completion.encode()) / 2**32


@pytest.fixture
def train(saved, device, tmp_path):
    def train(out, steps, kind="llama", device=device, model=(), **settings):
        start = {"name": saved(kind)} if kind else {"scratch": {"width": 64, "layers": 2, "heads": 2}}
        model = {**start, "device": str(device), "dtype": "float32", **dict(model)}
        given = {"rows": ROWS, "test_rows": False, "reward": scattered, "sampling": {"max_tokens": 4}, **COMMON}
        return etude.train(out=tmp_path / out, steps=steps, model=model, **given | settings)

    return train


def weights(run):
    [file] = run.path.glob("checkpoints/*/*model.safetensors")
    return torch.cat([weight.flatten() for weight in load_file(file).values()])


CASES = {
    "lora": {"objective": {"kl": True}},
    "offloaded": {"model": {"lora": False}, "optimizer": {"lr": 1e-3, "offload": True}},
    "diffusion": {"kind": None, "objective": {"name": "d1", "epochs": 1}},
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_moves_between_the_device_and_a_cpu_equals_one_that_stays_on_the_cpu(train, device, case):
    if device.type == "cpu":
        pytest.skip("needs an accelerator")
    stayed = train("stayed", 3, device="cpu", **CASES[case] | {"optimizer": COMMON["optimizer"]})
    for steps, place in enumerate((device, "cpu", device), 1):
        moved = train("moved", steps, device=place, **CASES[case])
    for name in ("reward", "grad_norm"):
        assert [step[name] for step in moved.metrics] == pytest.approx([step[name] for step in stayed.metrics], 1e-2)
    assert all(step["grad_norm"] > 0 for step in moved.metrics)
    assert (weights(moved) - weights(stayed)).abs().mean() < 2e-5  # a step moves a weight by about 1e-3


def test_every_thread_selects_the_device_before_it_uses_it(train, device, monkeypatch):
    if device.type != emulated.NAME:
        pytest.skip("only the emulated device can tell")
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # transformers' own threads name the device in full
    monkeypatch.setattr(emulated, "_thread", type(emulated._thread)())
    emulated.unselected_threads.clear()
    train("run", 3, device=f"{device}:0", max_lag=1, checkpoint_every=1)
    assert not emulated.unselected_threads


def test_running_out_of_memory_in_sampling_saves_the_run(train, tmp_path, monkeypatch):
    decode = ModelRunner.decode

    def failing(*arguments):
        if (tmp_path / "run/rollouts").exists():  # from the second step on
            raise torch.OutOfMemoryError("out of memory")
        return decode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "decode", failing)
        with pytest.raises(EtudeError, match=r"out of memory in sampling.*sampler_batch"):
            train("run", 2)
    assert [folder.name[-1] for folder in (tmp_path / "run/checkpoints").iterdir()] == ["1"]
    assert len(train("run", 2, sampler_batch=2).metrics) == 2
