"""Decoding and long training passes on a GPU, with random weights. It needs none of the tasks' packages.

Decoding is timed as shipped and with a look at every token. Training is timed at two lengths, so that the growth of its
memory shows. On a CPU, tiny sizes only show that the script works.

python benchmarks/gpu.py [DEVICE]
"""

import asyncio
import json
import sys
import time

import numpy as np
import torch

from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Request
from etude.core.views import MASK, View
from etude.inference import autoregressive
from etude.inference.local import local_sampler
from etude.models.hardware import choose_device
from etude.models.loading import load_policy
from etude.models.settings import ModelSettings

SIZES = {
    "cuda": {"model": {"width": 1024, "layers": 8, "heads": 8}, "rows": 256, "decoded": 256, "long": 65_536},
    "cpu": {"model": {"width": 32, "layers": 2, "heads": 2}, "rows": 8, "decoded": 20, "long": 256},
}
GROUP = 8


def tokens(count, seed):
    return tuple(np.random.default_rng(seed).integers(0, 256, count).tolist())


def measured(device, work):
    """Seconds, and the most memory in GiB, of a second call."""
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    started = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    peak = round(torch.cuda.max_memory_allocated(device) / 2**30, 2) if device.type == "cuda" else None
    return time.perf_counter() - started, peak


def decoding_rate(policy, rows, length):
    policy.renderer.stop_tokens = frozenset()
    sampler = local_sampler(policy, rows)
    requests = [Request(tokens(length, row // GROUP), Decoding(max_tokens=length), row) for row in range(rows)]

    async def together():
        await asyncio.gather(*map(sampler.sample, requests))

    seconds, _ = measured(policy.device, lambda: asyncio.run(together()))
    return round(rows * length / seconds)


def training_pass(policy, length, denoises):
    """Two completions of one prompt, each the last quarter of its row."""
    prompt, views = tokens(length * 3 // 4, 0), []
    for answer in (tokens(length // 4, 1), tokens(length // 4, 2)):
        if denoises:
            noised = tuple(token if place % 2 else MASK for place, token in enumerate(answer))
            views.append(View(prompt, noised, tuple(range(0, len(answer), 2)), answer[::2], clean=answer))
        else:
            views.append(View(prompt, answer, tuple(range(len(answer))), answer))
    seconds, peak = measured(policy.device, lambda: sum(each.logprobs.sum() for each in policy.score(views)).backward())
    return {"seconds": round(seconds, 3), "peak_gib": peak}


def main(device):
    size = SIZES[device.type]

    def load(kind, **settings):
        scratch = {**size["model"], "context": size["long"], **kind}
        return load_policy(ModelSettings.parse({"scratch": scratch, "device": str(device), **settings}))

    results = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"}
    results |= {"torch": torch.__version__, **size}
    for stride in (1, autoregressive.ACCELERATOR_STRIDE):
        autoregressive.CPU_STRIDE = autoregressive.ACCELERATOR_STRIDE = stride
        rate = decoding_rate(load({"causal": "qwen3"}), size["rows"], size["decoded"])
        results[f"decoded_per_second/stride-{stride}"] = rate
    for replays in (False, True):
        policy = load({"causal": "qwen3_5_moe"}, replay_routing=replays)
        results[f"decoded_per_second/moe{'-replay' * replays}"] = decoding_rate(policy, size["rows"], size["decoded"])
    for name, kind in (("shared-prompt", {"causal": "qwen3"}), ("block-causal", {"block_size": 32})):
        policy = load(kind, activation_checkpointing=True)
        for length in (size["long"] // 2, size["long"]):
            results[f"training/{name}/{length}"] = training_pass(policy, length, "block_size" in kind)
    print(json.dumps(results))


if __name__ == "__main__":
    try:
        main(choose_device(sys.argv[1] if sys.argv[1:] else "cuda"))
    except EtudeError as error:
        sys.exit(str(error))
