"""Whether a model learns through an outside agent that rewrites its history: examples/own_harness.py.

One of two pages holds a digit among letters, and the last reply must be that digit. The agent shows the model one page
and its own last reply, and nothing else. So each turn is a segment, and a digit on the first page reaches the end only
through the reply of the first segment. The model starts from random weights, and there is no SFT.

Each seed's run is kept, so the same command resumes. The settings were chosen on seeds 10 and 11, after TARGET was set.

python benchmarks/harness_learning.py [--out DIR] [--seeds 0 1 2]
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import etude
from etude.runs.run import RunFolder

TARGET = 80  # held-out pass@1 on every seed: over all problems, and over those whose digit is on the first page
HARNESS = f"{Path(__file__).absolute().parents[1]}/examples/own_harness.py:run"
DIGITS, LETTERS, PAGE, HELD_OUT, STEPS = "1234", "abcd", 3, 256, 70


def problems():
    """Distinct rows to train on, and others to hold out."""
    rng, books = random.Random(0), {}
    while len(books) < 1000:
        text, digit = rng.choices(LETTERS, k=2 * PAGE), rng.choice(DIGITS)
        text[rng.randrange(len(text))] = digit
        books["".join(text)] = digit
    rows = [{"prompt": "?", "pages": [text[:PAGE], text[PAGE:]], "answer": digit} for text, digit in books.items()]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def save_model(folder, seed):
    """Its vocabulary is so small that random replies are sometimes right."""
    vocabulary = {token: place for place, token in enumerate(["<end>", *f"?\n{DIGITS}{LETTERS}"])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    size["initializer_range"] = 0.1  # The default suits a model that is a hundred times as wide.
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=0, **size)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def outcome(attempts):
    by_page = {"first_page": [], "second_page": []}
    for attempt in attempts:
        is_first = not set(attempt["prompt"][0]["content"]).isdisjoint(DIGITS)
        by_page["first_page" if is_first else "second_page"].append(attempt["correct"])
    by_page["pass@1"] = by_page["first_page"] + by_page["second_page"]
    return {name: round(100 * fmean(own), 1) for name, own in by_page.items()}


def cell(out, seed):
    if not (start := out / f"random-{seed}").exists():
        save_model(start, seed)
    train, test = problems()
    run = etude.train(
        out=out / f"rl-{seed}",
        quiet=True,
        seed=seed,
        steps=STEPS,
        prompts_per_step=8,
        group_size=6,
        model={"name": str(start), "device": "cpu", "dtype": "float32", "lora": False},
        task={"name": "agent", "harness": HARNESS, "train": train, "test": test, "limits": {"lockstep": True}},
        sampling={"max_tokens": 1},
        objective={"name": "grpo", "entropy_bonus": 0.1},
        optimizer={"lr": 5e-3},
        eval={"every": STEPS},
    )
    before, after = (outcome(RunFolder(run.path).eval_attempts(step)) for step in (0, STEPS))
    return {"before": before, "after": after, "segments": fmean(step["agent/segments"] for step in run.metrics)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs/harness-learning"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()

    cells = {seed: cell(options.out, seed) for seed in options.seeds}
    least = min(own["after"][name] for own in cells.values() for name in ("pass@1", "first_page"))
    print(json.dumps({"seeds": cells, "target": TARGET, "meets_target": least >= TARGET}))


if __name__ == "__main__":
    main()
