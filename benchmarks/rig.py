"""What faults.py and scale.py share: tiny runs of the three kinds, in processes that start at once."""

import gc
import json
import multiprocessing
import zlib
from pathlib import Path

import tomli_w
import torch

import etude
from etude.config.overrides import override

FORK = multiprocessing.get_context("fork")
"""Importing torch takes seconds, and forking a process that has done so takes milliseconds."""
KINDS = ("autoregressive", "diffusion", "agent")
GUESSING = f"{Path(__file__).absolute().parents[1]}/examples/own_environment.py:Guessing"
SIZE = {"width": 32, "layers": 2, "heads": 2, "context": 16_384}


def scattered(completion, row):
    """A reward that leaves no group flat, so that every step moves the weights."""
    return zlib.crc32(completion.encode()) / 2**32


def write_rows(path, count, first=0):
    with path.open("w") as file:
        for number in range(first, first + count):
            row = {"prompt": f"Say a digit after {number:07d}.", "solution": str(number % 10), "secret": number % 10}
            print(json.dumps(row), file=file)
    return str(path)


def recipes(folder):
    """A table for each kind. Each is trained once here, so that a fork has nothing left to import."""
    torch.set_num_threads(1)  # a fork cannot use its parent's pool of threads
    rows = {"train": write_rows(folder / "train.jsonl", 10), "test": write_rows(folder / "test.jsonl", 4, first=10)}
    common = {
        "prompts_per_step": 2,
        "group_size": 4,
        "model": {"device": "cpu", "dtype": "float32"},
        "task": {"name": "custom", **rows, "verifier": scattered},
        "sampling": {"max_tokens": 8},
        "optimizer": {"lr": 1e-3},
    }
    causal = {"model.scratch": SIZE | {"causal": "qwen3"}}
    base = etude.train(out=folder / "random", quiet=True, steps=1, **override(common, causal)).export(folder / "base")
    changes = {
        "autoregressive": {"model.name": str(base), "objective.kl": True, "curriculum": "posterior"},
        "diffusion": {
            "model.scratch": SIZE,
            "objective": {"name": "d1", "epochs": 2},
            "blocks": {"name": "r1", "sizes": [4, 8], "size": 8},
            "sampling.steps": 4,
        },
        "agent": causal
        | {"task": {"name": "agent", "world": GUESSING, **rows, "limits": {"turns": 3, "lockstep": True}}},
    }
    tables = {kind: override(common, changes[kind]) for kind in KINDS}
    for kind, table in tables.items():
        etude.train(out=folder / f"warm-{kind}", quiet=True, steps=1, **table).summary()
    gc.freeze()
    return tables


def write_recipe(path, table):
    path.write_text(tomli_w.dumps(table))
    return path
