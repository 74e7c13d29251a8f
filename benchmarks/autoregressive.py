"""A whole GRPO step in etude and in TRL's GRPOTrainer, side by side.

    make benchmark-tools
    .venv/bin/python benchmarks/autoregressive.py [--search]

Both train SmolLM2-135M-Instruct with the same adapter, precision and prompts, each in a process of its own. The model's
stop token is one that it does not draw, so every completion has the full length. The reward is random, so no group is
flat. `--search` times each of TRL's candidate settings and takes the fastest on your machine, as is always done
on an accelerator.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNUSED_TOKEN = "<jupyter_script>"
LOCAL_GSM8K = Path(__file__).parents[2] / "shared/data/gsm8k/train.jsonl"
GROUP, RANK, ALPHA, RATE, SHOTS = 8, 16, 32, 1e-6, 4


@dataclass(frozen=True)
class Workload:
    prompts: int
    tokens: int
    timed_steps: int
    trl_rows: int
    """In a micro-batch: the fastest found."""
    recomputed: float
    """etude's activation checkpointing, which costs it time and saves it memory."""
    pass_tokens: int | None
    """etude's `micro_batch_tokens`, when it is timed again with nothing recomputed."""


WORKLOADS = {
    "short": Workload(4, 24, timed_steps=3, trl_rows=8, recomputed=0.5, pass_tokens=256),
    "long": Workload(2, 64, timed_steps=1, trl_rows=1, recomputed=1.0, pass_tokens=None),
}
TRL_CANDIDATES = [{"rows": rows, "attention": kind} for rows in (1, 4, 8, 16) for kind in ("sdpa", "eager")]


def prepare(folder: Path) -> None:
    """Writes the model and each workload's prompts, already in the chat template, for both trainers to read."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from etude.tasks.task import Task

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    words = Task.parse("arithmetic").problems("train")
    maths = Task.parse({"name": "gsm8k"} | ({"train": LOCAL_GSM8K} if LOCAL_GSM8K.exists() else {})).problems("train")

    def few_shot(number: int) -> list[dict[str, Any]]:
        """Each prompt has examples of its own, so that only the rows of one group have much in common."""
        *shown, asked = (maths[number * (SHOTS + 1) + place] for place in range(SHOTS + 1))
        text = "".join(f"Question: {each.row['question']}\nAnswer: {each.row['answer']}\n\n" for each in shown)
        return [{"role": "user", "content": f"{text}Question: {asked.row['question']}"}]

    chats = {"short": lambda number: [{"role": "user", "content": words[number].prompt}], "long": few_shot}
    for name, workload in WORKLOADS.items():
        numbers = range(workload.prompts * (1 + workload.timed_steps))
        texts = [
            tokenizer.apply_chat_template(chats[name](n), tokenize=False, add_generation_prompt=True) for n in numbers
        ]
        rows = [{"prompt": text, "tokens": len(tokenizer.encode(text))} for text in texts]
        (folder / f"{name}.json").write_text(json.dumps(rows))

    tokenizer.chat_template, tokenizer.eos_token = None, UNUSED_TOKEN
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")


def uses_bfloat16() -> bool:
    import torch

    from etude.models.hardware import choose_device, choose_dtype

    return choose_dtype("auto", choose_device("auto")) is torch.bfloat16


def rows_of(folder: Path, name: str) -> list[dict[str, Any]]:
    return json.loads((folder / f"{name}.json").read_text())


def in_training_order(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows as etude will draw them, so that each of TRL's steps gets the same prompts."""
    from etude.curricula.named.orders import Shuffle

    return [rows[index] for index in Shuffle().build(rows, seed=0).draw(len(rows), step=0)]


def run_etude(folder: Path, name: str, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    import etude

    workload, model = WORKLOADS[name], dict(options)
    run = etude.train(
        micro_batch_tokens=model.pop("micro_batch_tokens", None),
        rows=rows_of(folder, name),
        reward=lambda completion, row: random.random(),
        test_rows=False,
        out=tempfile.mkdtemp(dir=folder),
        quiet=True,
        steps=steps,
        prompts_per_step=workload.prompts,
        group_size=GROUP,
        model={"name": folder / "model", "lora": {"rank": RANK, "alpha": ALPHA}, **model},
        sampling={"max_tokens": workload.tokens},
        optimizer={"lr": RATE},
        eval=False,
    )
    assert not any(step["no_signal"] for step in run.metrics)
    return {
        "seconds": [step["seconds"] for step in run.metrics],
        "training_seconds": [step["seconds"] - step["rollout_seconds"] for step in run.metrics],
        "length": statistics.fmean(step["length"] for step in run.metrics),
    }


def run_trl(folder: Path, name: str, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from etude.models.hardware import keep_freed_memory

    keep_freed_memory()  # etude sets the allocator so, and it is no part of either trainer
    workload, marks, lengths = WORKLOADS[name], [], []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [random.random() for _ in completion_ids]

    config = GRPOConfig(
        tempfile.mkdtemp(dir=folder),
        model_init_kwargs={
            "dtype": torch.bfloat16 if uses_bfloat16() else torch.float32,
            "attn_implementation": options["attention"],
        },
        use_cpu=not torch.accelerator.is_available(),
        bf16=uses_bfloat16(),
        gradient_checkpointing=False,
        per_device_train_batch_size=options["rows"],
        gradient_accumulation_steps=workload.prompts * GROUP // options["rows"],
        num_generations=GROUP,
        max_completion_length=workload.tokens,
        loss_type="grpo",
        learning_rate=RATE,
        max_steps=steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to=[],
    )
    GRPOTrainer(
        str(folder / "model"),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(in_training_order(rows_of(folder, name))),
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    return {"seconds": [end - start for start, end in itertools.pairwise(marks)], "length": statistics.fmean(lengths)}


def measure(trainer: str, folder: Path, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Runs one trainer in a new process: a step to warm up, and then the timed ones."""
    workload = WORKLOADS[name]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(_measure_here, trainer, folder, name, options).result()
    if result["length"] < 0.99 * workload.tokens:
        raise RuntimeError(f"{trainer}'s completions ended early, so the lengths are not the same.")
    result |= {key: statistics.fmean(result[key][1:]) for key in ("seconds", "training_seconds") if key in result}
    print(f"{name:6}{trainer:6}{result['seconds']:7.1f} s {result['memory_mb']:6} MB  {options}", flush=True)
    return result


def _measure_here(trainer: str, folder: Path, name: str, options: dict[str, Any]) -> dict[str, Any]:
    import torch

    with contextlib.redirect_stdout(sys.stderr):
        result = {"etude": run_etude, "trl": run_trl}[trainer](folder, name, 1 + WORKLOADS[name].timed_steps, options)
    if torch.cuda.is_available():
        return result | {"memory_mb": torch.cuda.max_memory_allocated() >> 20}
    # Not `ru_maxrss`, which a new process inherits from its parent.
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return result | {"memory_mb": int(peak[1]) >> 10}


def matrix_peak() -> float:
    """The best rate, in FLOP/s, of a large product in the precision that the trainers use."""
    import torch

    from etude.models.hardware import choose_device, choose_dtype

    device = choose_device("auto")
    size = 2048 if device.type == "cpu" else 8192
    matrix, times = torch.randn(size, size, dtype=choose_dtype("auto", device), device=device), []
    for _ in range(20):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def useful_flops(folder: Path, name: str) -> float:
    """Of one forward pass over a step: the frozen weights' products, with each prompt once."""
    config, workload = json.loads((folder / "model/config.json").read_text()), WORKLOADS[name]
    width, key_width = config["hidden_size"], config["num_key_value_heads"] * config["head_dim"]
    body = config["num_hidden_layers"] * width * (2 * width + 2 * key_width + 3 * config["intermediate_size"])
    timed = in_training_order(rows_of(folder, name))[workload.prompts :]
    prompts = sum(row["tokens"] for row in timed) / workload.timed_steps
    completions = workload.prompts * GROUP * workload.tokens
    return 2 * (body * (prompts + completions) + width * config["vocab_size"] * completions)


def compare(folder: Path, name: str, search: bool) -> dict[str, Any]:
    import torch

    workload = WORKLOADS[name]
    fastest_found = {"rows": workload.trl_rows, "attention": "eager" if uses_bfloat16() else "sdpa"}
    candidates = TRL_CANDIDATES if search or torch.accelerator.is_available() else [fastest_found]
    trl = min((measure("trl", folder, name, options) for options in candidates), key=lambda result: result["seconds"])
    settings = {"activation_checkpointing": workload.recomputed}
    ours = measure("etude", folder, name, settings)
    unshared = measure("etude", folder, name, {**settings, "share_prompts": False})
    stored = measure("etude", folder, name, {"micro_batch_tokens": workload.pass_tokens})
    forward, peak = useful_flops(folder, name), matrix_peak()

    def figures(result: dict[str, Any]) -> dict[str, Any]:
        return {
            "etude": result,
            "speedup": trl["seconds"] / result["seconds"],
            "memory_ratio": result["memory_mb"] / trl["memory_mb"],
            # Sampling is one forward pass; training is one more, and a backward pass to the inputs alone.
            "share_of_peak": 3 * forward / result["seconds"] / peak,
            "training_share_of_peak": 2 * forward / result["training_seconds"] / peak,
        }

    return {
        "prompt_tokens": round(statistics.fmean(row["tokens"] for row in rows_of(folder, name))),
        "trl": trl,
        **figures(ours),
        "nothing_recomputed": figures(stored),
        "speedup_unshared": trl["seconds"] / unshared["seconds"],
        "peak_gflops": peak / 1e9,
        "speedup_at_peak": trl["seconds"] / (3 * forward / peak),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        results = {name: compare(Path(scratch), name, arguments.search) for name in arguments.workload or WORKLOADS}
    print(json.dumps({"speedup": min(result["speedup"] for result in results.values()), **results}))


if __name__ == "__main__":
    main()
