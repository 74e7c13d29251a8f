"""What the processes of a test do. They are new processes, so they find it by name."""

import faulthandler
import json
import os
import re
import shutil
import signal
import threading
import time
import zlib
from collections import defaultdict
from functools import partial

import pytest
import torch

import etude
from etude.launch.processes import join_process_group, launch
from etude.learner import optimizer
from etude.learner.learner import Learner
from etude.learner.optimizer import OptimizerSettings
from etude.models.loading import load_policy
from etude.models.settings import ModelSettings
from etude.models.sharding import ParallelDims, Sharding, own_slice
from etude.objectives.terms import Loss, Term
from etude.training import checkpointer
from tests import tiny
from tests.servers import FORKS

ROWS = [{"prompt": word, "solution": word[::-1]} for word in ("one", "three", "seventeen", "six", "a long question")]
HELD_OUT = [{"prompt": f"tell {number}"} for number in range(7)]


def scattered(completion, row):
    return zlib.crc32(completion.encode()) / 2**32


def train(out, model, **settings):
    defaults = {"steps": 2, "prompts_per_step": 3, "group_size": 4, "sampling.max_tokens": 8, "quiet": True}
    # Adam would blow the rounding of a gradient near zero up to a whole step.
    defaults |= {"optimizer": {"lr": 0.01, "eps": 1e-3}, "rows": ROWS, "test_rows": HELD_OUT, "reward": scattered}
    return etude.train(out=out, model={"device": "cpu", "dtype": "float32", **model}, **defaults | settings)


def evaluate(out, model):
    task = {"name": "custom", "test": HELD_OUT, "verifier": scattered}
    settings = {"task": task, "samples": 2, "sampler_batch": 1, "sampling": {"max_tokens": 8, "temperature": 1.0}}
    return etude.evaluate(model, out=out, quiet=True, **settings, **{"model.device": "cpu", "model.dtype": "float32"})


def learn_unevenly(out, model, lora):
    """One term of five views, so that one process has all the work and the other none."""
    ranks = join_process_group("cpu")
    settings = ModelSettings.parse({"name": model, "device": "cpu", "dtype": "float32", "lora": lora})
    sharding = Sharding(ParallelDims(), settings, ranks) if ranks.size > 1 else None
    policy = load_policy(settings, 0, ranks, sharding)
    views = [tiny.view((4, 5), (6, 7, token)) for token in range(8, 13)]
    old = [view.under(view.parameters.OLD) for view in views]

    def loss(scores):
        return Loss(scores[views[0]].logprobs.sum() * sum(scores[view].logprobs.sum() for view in old), 1)

    learner = Learner(policy, OptimizerSettings(), 1)
    metrics = learner.learn([learner.shares.of_terms([Term([views[0], *old], loss)])[ranks.rank]], 1e-3)
    weights = list(policy.network.module.parameters())
    held = sum(own_slice(weight).numel() for weight in weights) / sum(weight.numel() for weight in weights)
    ranks.on_leader(lambda: out.write_text(json.dumps({**metrics, "held": held})))


def stop_one_and_resume(train):
    """Only the second process gets the signal, during the second step."""
    out = train.args[0]

    def signalling(completion, row):
        if os.environ["RANK"] == "1" and (out / "metrics.jsonl").exists() and not any(out.glob("*/step-000001")):
            os.kill(os.getpid(), signal.SIGTERM)
        return scattered(completion, row)

    signalling.__name__ = scattered.__name__  # it names a metric
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        train(reward=signalling)
    assert (out / "checkpoints/step-000001").exists()
    train(reward=signalling)


def _await_steps(out, steps):
    deadline = time.monotonic() + 60
    while (out / "metrics.jsonl").read_text().count("\n") < steps and time.monotonic() < deadline:
        time.sleep(0.01)


def die_in_the_second_save(train):
    """Each save begins to write only after the next update. The second process dies with the optimiser's part to go."""
    out, write = train.args[0], checkpointer.write_shards

    def late(tensors, folder, ranks):
        step = int(re.search(r"step-(\d+)", str(folder))[1])
        _await_steps(out, step + 1)
        if (step, folder.name, ranks.rank) == (2, "optimizer", 1):
            os.kill(os.getpid(), signal.SIGKILL)
        write(tensors, folder, ranks)

    checkpointer.write_shards = late
    train()


def crash_during_a_save(train):
    write, has_crashed = checkpointer.write_shards, threading.Event()

    def late(*arguments):
        has_crashed.wait(60)
        time.sleep(0.2)
        write(*arguments)

    def crash(self):
        if self._writing:
            has_crashed.set()
            raise ZeroDivisionError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpointer, "write_shards", late)
        patch.setattr(checkpointer.Checkpointer, "check", crash)
        with pytest.raises(ZeroDivisionError):
            train()
    assert (train.args[0] / "checkpoints/step-000001").exists()


def lack_room_to_sample_and_resume(train):
    """After the first update, only the second process cannot allocate the sampler's copy."""
    new_empty = torch.Tensor.new_empty

    def refusing(tensor, size, **options):
        if os.environ["RANK"] == "1" and isinstance(tensor, torch.nn.Parameter) and size and not tensor.numel():
            raise torch.OutOfMemoryError
        return new_empty(tensor, size, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.Parameter, "new_empty", refusing, raising=False)
        with pytest.raises(etude.EtudeError, match="out of memory for the sampler's copy"):
            train()
    assert (train.args[0] / "checkpoints/step-000001").exists()
    train()


def fail_to_save_and_resume(train):
    """The second process cannot write the first checkpoint, and finds that out only after the next step is logged."""
    out, write = train.args[0], checkpointer.write_shards

    def too_late(tensors, folder, ranks):
        _await_steps(out, 2)
        write(tensors, folder / "config.json" if ranks.rank else folder, ranks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpointer, "write_shards", too_late)
        with pytest.raises(etude.EtudeError, match="step-000001 cannot be written"):
            train()
    assert len(etude.Run(out).metrics) == 2
    assert not any(out.glob("checkpoints/step-*"))
    train()


def watch_precision(train, out):
    """Writes down the dtypes of the weights that the learner's modules compute with, and of the gradients."""
    seen, take = defaultdict(set), optimizer._take_gradients

    def note(module, arguments, output):
        name = type(module).__name__.removeprefix("FSDP")
        if torch.is_grad_enabled() and name.endswith(("Experts", "DeltaNet", "Router")):
            seen[name] |= {str(weight.dtype) for weight in module.parameters()}

    def noting(weights):
        gradients = take(weights)
        seen["gradients"] |= {str(gradient.dtype) for gradient in gradients.values()}
        return gradients

    with torch.nn.modules.module.register_module_forward_hook(note), pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimizer, "_take_gradients", noting)
        train()
    join_process_group("cpu").on_leader(lambda: out.write_text(json.dumps({k: sorted(seen[k]) for k in seen})))


def copy(run, *targets):
    join_process_group("cpu").on_leader(lambda: [shutil.copytree(run, target) for target in targets])


def run_in(processes, *jobs):
    """Does the jobs in turn. A fork of this process would inherit the state of earlier tests' threads, without them."""
    method = "spawn" if torch.accelerator.is_available() else FORKS.get_start_method()
    launch(partial(_in_turn, jobs), processes, method)


def _in_turn(jobs):
    faulthandler.enable()  # so that a crash in native code shows where it was
    torch.set_num_threads(1)
    for job in jobs:
        job()
