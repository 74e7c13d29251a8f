"""What the endpoint adds to a training step of 64 episodes: etude's own loop beside an agent that does the same.

The agent uses OpenAI's client, whose work counts too. The two take turns, after a short step to warm up, and the faster
step of each counts. With --lockstep they sample the same ids. Without it, batches and so rounding depend on timing.

python benchmarks/harness.py [--model NAME | --width N] [--turns 3] [--tokens 32] [--repeats 2] [--lockstep]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

import etude
from etude import Environment, Observation, Verdict
from etude.runs.run import RunFolder

HTTP = DefaultAsyncHttpxClient(trust_env=False)
PROMPTS, GROUP = 8, 8
FOLLOW_UP = "Go on, and add something new."


def score(text):
    return sum(text.encode()) % 100 / 100


class Prodding(Environment):
    def __init__(self, row):
        self.left = row["turns"]

    async def respond(self, text):
        self.left -= 1
        return Observation(FOLLOW_UP, ends=not self.left)

    async def grade(self, text, tokens):
        return Verdict(False, score(text))


async def prodding(row, endpoint):
    client = AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=HTTP)
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(row["turns"]):
        text = (
            (await client.chat.completions.create(model=endpoint.model, messages=messages)).choices[0].message.content
        )
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": FOLLOW_UP}]
    return Verdict(False, score(text))


def step(out, options, **agent):
    """Its seconds, and the ids of its episodes."""
    rows = [{"prompt": f"Tell a story about {count} cats.", "turns": options.turns} for count in range(2, 2 + PROMPTS)]
    limits = {"lockstep": options.lockstep, "stop_loops": False}
    scratch = {"causal": "qwen3", "width": options.width, "layers": 4, "heads": 4}
    run = etude.train(
        out=out,
        quiet=True,
        steps=1,
        prompts_per_step=PROMPTS,
        group_size=GROUP,
        model={"scratch": scratch, "dtype": "float32"} if options.width else options.model,
        task={"name": "agent", "train": rows, "test": False, "limits": limits, **agent},
        curriculum="fixed",
        sampling={"max_tokens": options.tokens},
    )
    return run.metrics[0]["seconds"], [attempt["tokens"] for attempt in RunFolder(run.path).rollouts(1)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--width", type=int, help="of a model of four layers with random weights, in place of --model")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="the most in one reply")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--lockstep", action="store_true")
    options = parser.parse_args()

    agents = {"own": {"world": Prodding}, "endpoint": {"harness": prodding}}
    seconds, ids = {name: [] for name in agents}, {}
    with tempfile.TemporaryDirectory() as folder:
        step(Path(folder, "warm"), argparse.Namespace(**vars(options) | {"turns": 1, "tokens": 1}), harness=prodding)
        for repeat in range(options.repeats):
            for name in sorted(agents, reverse=bool(repeat % 2)):
                taken, ids[name] = step(Path(folder, f"{name}-{repeat}"), options, **agents[name])
                seconds[name].append(taken)
                print(f"{name}: {taken:.2f} s", file=sys.stderr)
    own, endpoint = (min(seconds[name]) for name in agents)
    figures = {"seconds": seconds, "added": endpoint / own - 1}
    figures["ms_a_request"] = 1000 * (endpoint - own) / (PROMPTS * GROUP * options.turns)
    figures["tokens"] = {name: sum(map(len, own)) for name, own in ids.items()}
    print(json.dumps(figures | {"same_ids": ids["own"] == ids["endpoint"], "workload": vars(options)}))


if __name__ == "__main__":
    main()
