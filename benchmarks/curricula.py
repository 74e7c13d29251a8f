"""How many tokens each curriculum generates before a model reaches a held-out accuracy.

A seed's saving is shuffle's tokens over the curriculum's, and a study's is the median of its seeds'. Every cell has the
same budget of completions for a step. If shuffle falls short of the target, it is run again at half and at twice the
learning rate, and its best run counts; a seed on which all three fall short is left out. On `unseen` it also always has
a run at half the rate, since it nearly stalls there. Any other cell gives up after twice shuffle's steps, and saves 0.

The rates of `small` and `unseen` were shuffle's best on seeds from 10 up, and `even` takes that of `unseen`. On those
seeds, SmolLM2 did not do clearly better at half or twice its rate. Defaults and the headline's curriculum come from
them too. The same command resumes.

python benchmarks/curricula.py [--out DIR] [--studies small unseen even smollm] [--cells ...] [--seeds ...] [--target X]
"""

import argparse
import functools
import itertools
import json
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple
from unittest.mock import patch

import curricula_tasks as tasks
import torch
import transformers

import etude
from etude.builders.difficulty import MapSettings, build_map, extend_map
from etude.curricula.coordinator import Coordinator
from etude.curricula.named.orders import Shuffle
from etude.curricula.named.posterior import Posterior
from etude.runs.run import RunFolder


class Study(NamedTuple):
    pool: int
    target: float
    """The share of the held-out problems that must be solved greedily."""
    rate: float
    prompts: int
    most_steps: int
    evaluate_every: int
    oracle_candidates: int = 1024


GROUP, SEEDS = 8, range(5)
STUDIES = {
    "small": Study(256, 0.7, 1e-3, 8, 600, 20),
    "unseen": Study(16_384, 0.7, 2e-3, 8, 600, 20),
    "even": Study(16_384, 0.7, 2e-3, 8, 600, 20),
    "smollm": Study(20_000, 0.3, 3e-4, 4, 56, 8, oracle_candidates=64),
}

SCHEDULE = {"bootstrap_steps": 40, "warmup_steps": 40, "total_steps": 360}  # the base preset, for 400 steps
CELLS = {
    "shuffle": {},
    "grow": {"grow": True},
    "posterior_grow": {"name": "posterior", "grow": True},
    "posterior": {"name": "posterior"},
    "pairs": {},  # groups of 2 that never grow, to tell what growing adds to having more prompts
    "oracle_grow": {"name": f"{Path(__file__).stem}:Oracle", "grow": True},
    "buckets": {"name": "buckets", **SCHEDULE},
}
HEADLINE = "grow"


class Oracle(Posterior):
    """The posterior's weights from the pass rates under the run's latest checkpoint. A step has `candidates` in all."""

    name: str = "oracle"
    run: str
    model: str
    task: dict

    def build(self, problems, seed, group_size=GROUP):
        return OracleSelector(self, problems, seed)


class OracleSelector(etude.Selector):
    def __init__(self, settings, problems, seed):
        self._settings, self._problems, self._seed = settings, problems, seed
        self._task, self._order = etude.Task.parse(settings.task), Shuffle().build(problems, seed)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
        self._load = functools.lru_cache(1)(transformers.AutoModelForCausalLM.from_pretrained)

    @torch.no_grad()
    def draw(self, count, step):
        settings, checkpoints = self._settings, RunFolder(self._settings.run).checkpoints
        saved = checkpoints.steps()
        model = self._load(checkpoints.path(saved[-1]) if saved else settings.model, dtype="float32")
        candidates = self._order.draw(min(settings.candidates, len(self._problems)), step)
        rates = self._task.pass_rates(model, self._tokenizer, [self._problems[index] for index in candidates])
        weights = settings.weights(settings.prospects(rates.double().numpy(), GROUP)) + 1e-12
        random = etude.stream(self._seed, "oracle", step)
        return random.choice(candidates, count, replace=False, p=weights / weights.sum()).tolist()

    def exclude(self, index):
        raise NotImplementedError("The study does not retire problems.")

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def prepared(out, name, seed):
    """The settings for a study's model and task, whose files are written if they are not there yet."""
    pool = STUDIES[name].pool
    if name == "smollm":
        folder, task = out / "gym", {"name": "curricula_tasks:ShortAnswers", **tasks.GYM}
        model, max_tokens = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, tasks.ANSWER_TOKENS
        if not (folder / "test.jsonl").exists():
            tasks.prepare_gym(folder, pool, held_out=200)
    else:
        folder, task = out / f"{'even' if name == 'even' else 'mixed'}-{seed}", {"name": "curricula_tasks:Translate"}
        model, max_tokens = {"name": folder / "model", "lora": False}, 2
        if not (folder / "model" / "model.safetensors").exists():
            reliability = tasks.EVEN if name == "even" else tasks.MIXED
            tasks.prepare_translate(folder, seed, reliability, [STUDIES["small"].pool, STUDIES["unseen"].pool])
    return {
        "model": model | {"dtype": "float32"},
        "task": task | {"train": folder / f"pool-{pool}.jsonl", "test": folder / "test.jsonl"},
        "sampling": {"max_tokens": max_tokens, "temperature": 1.0},
        "sampler_batch": 512,
        "quiet": True,
    }


def offline_pass(folder, pool, common):
    """Makes a map, and returns its tokens: 32 attempts at each of 256 problems, or 8 at a sample of 256."""
    sample = {"samples": 32} if pool == 256 else {"samples": 8, "problems": 256}
    settings = common | sample | {"model": {"dtype": "float32"}}
    results = etude.evaluate(common["model"]["name"], out=folder / "attempts", split="train", **settings)
    if pool == 256:
        build_map(str(results.path), folder / "map.jsonl", MapSettings())
    else:
        print(extend_map(str(results.path), folder / "map.jsonl", etude.Task.parse(common["task"]), MapSettings()))
    return sum(attempt["length"] for attempt in results.attempts())


@contextmanager
def curriculum_clock():
    """Collects the CPU time of each call that draws problems or learns from groups."""
    seconds = []

    def timed(method):
        def call(*arguments):
            started = time.thread_time()
            result = method(*arguments)
            seconds.append(time.thread_time() - started)
            return result

        return call

    with patch.multiple(Coordinator, draw=timed(Coordinator.draw), observe=timed(Coordinator.observe)):
        yield seconds


def tokens_to_target(run, target):
    """Where the held-out curve, joined by straight lines, first reaches the target. None if it never does."""
    spent = [0, *itertools.accumulate(step["tokens"] for step in run.metrics)]
    for (before, low), (after, high) in itertools.pairwise((spent[own["step"]], own["pass@1"]) for own in run.evals):
        if high >= target:
            return round(before + (after - before) * (target - low) / (high - low))
    return None


def train(out, name, seed, kind, rate, steps, folder):
    """Trains one run to the study's target, and returns the figures that its folder does not hold."""
    study, curriculum, offline = STUDIES[name], dict(CELLS[kind]), 0
    common = prepared(out, name, seed)
    if kind == "oracle_grow":
        task = {"name": common["task"]["name"], **(tasks.GYM if name == "smollm" else {})}
        curriculum |= {"run": str(folder), "model": str(common["model"]["name"]), "task": task}
        curriculum["candidates"] = study.oracle_candidates
    if kind == "buckets":
        offline = offline_pass(out / name / f"offline-{seed}", study.pool, common)
        curriculum["map"] = out / name / f"offline-{seed}" / "map.jsonl"
    size, started = 2 if kind == "pairs" else GROUP, time.process_time()
    with curriculum_clock() as seconds:
        etude.train(
            out=folder,
            seed=seed,
            steps=steps,
            prompts_per_step=study.prompts * GROUP // size,
            group_size=size,
            checkpoint_every=4 if kind == "oracle_grow" else 1000,
            optimizer={"lr": rate},
            eval={"every": study.evaluate_every, "problems": False, "target": study.target},
            curriculum=curriculum,
            **common,
        )
    return {"offline": offline, "cpu_seconds": time.process_time() - started, "curriculum_seconds": sum(seconds)}


def cell(out, name, seed, kind, target, rate, steps):
    """The figures of one run, which is trained unless it is stored."""
    folder = out / name / f"{kind}-{seed}{f'-at-{rate}' * (rate != STUDIES[name].rate)}"
    if not (stored := folder.with_name(f"{folder.name}.json")).exists():
        stored.write_text(json.dumps(train(out, name, seed, kind, rate, steps, folder)))
    run, figures = etude.Run(folder), json.loads(stored.read_text())
    tokens = tokens_to_target(run, target)
    figures |= {
        "tokens": tokens and tokens + figures["offline"],
        "steps": len(run.metrics),
        "curve": [round(100 * own["pass@1"], 1) for own in run.evals],
        "flat": round(fmean(step["no_signal"] for step in run.metrics), 2),
    }
    print(name, folder.name, figures, flush=True)
    return figures


def baseline(out, name, seed, target):
    """The figures of shuffle's best run, or None if it stalls at every rate."""
    study, shuffle = STUDIES[name], functools.partial(cell, out, name, seed, "shuffle", target)
    first = shuffle(study.rate, study.most_steps)
    factors = [0.5, 2] if not first["tokens"] else [0.5] if name == "unseen" else []
    runs = [first, *(shuffle(study.rate * factor, study.most_steps) for factor in factors)]
    return min((own for own in runs if own["tokens"]), key=lambda own: own["tokens"], default=None)


def savings(out, name, kinds, seeds, target):
    """For each curriculum, each seed's saving, their median, and the median saving in the whole run's CPU time."""
    study, table = STUDIES[name], {}
    target = min(target, study.target)
    baselines = {seed: own for seed in seeds if (own := baseline(out, name, seed, target))}
    for kind in kinds:
        if baselines and kind != "shuffle" and (name, kind) != ("smollm", "buckets"):
            pairs = [
                (base, cell(out, name, seed, kind, target, study.rate, min(2 * base["steps"], study.most_steps)))
                for seed, base in baselines.items()
            ]
            each = [round(base["tokens"] / own["tokens"], 2) if own["tokens"] else 0 for base, own in pairs]
            cpu = median(base["cpu_seconds"] / own["cpu_seconds"] for base, own in pairs)
            table[kind] = {"by_seed": each, "median": round(median(each), 2), "cpu": round(cpu, 2)}
    return {"shuffle_tokens": {seed: own["tokens"] for seed, own in baselines.items()}, **table}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/curricula"))
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=["small", "unseen", "even"])
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=["grow", "posterior_grow"])
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--target", type=float, default=1, help="a lower one than the study's, read from the same runs")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    out = options.out.absolute()
    studies = {name: savings(out, name, options.cells, options.seeds, options.target) for name in options.studies}
    headline = {
        key: studies.get(name, {}).get(HEADLINE, {}).get("median")
        for key, name in (("saving", "small"), ("saving_unseen", "unseen"))
    }
    counted = {name: len(own["shuffle_tokens"]) for name, own in studies.items()}
    print(json.dumps({**studies, "headline": HEADLINE, "seeds_counted": counted, **headline}))


if __name__ == "__main__":
    main()
