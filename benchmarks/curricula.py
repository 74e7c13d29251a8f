"""How many completions each curriculum generates before a small model reaches a held-out accuracy.

The task is to translate two words into two digits by a hidden table of 200 words. The starting model has learnt from a
teacher who gets each word right at a rate of its own, so its pass rates are spread like those that open-instruct fitted
on DAPO-Math. Rows hold a question and its answer, and nothing that tells their difficulty.

The task, the learning rate, the target and the posterior's defaults were chosen on seeds from 10 up. Each cell is kept
under --out, so the same command resumes.

python benchmarks/curricula.py [--out DIR] [--seeds 0 1 2] [--brief] [--smollm]
"""

import argparse
import itertools
import json
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from scipy import stats
from tokenizers import Tokenizer, models, pre_tokenizers

import etude
from etude.builders.difficulty import MapSettings, build_map
from etude.core.randomness import stream
from etude.core.records import Verdict
from etude.curricula.curriculum import Curriculum
from etude.curricula.named.posterior import Posterior
from etude.curricula.selector import Selector
from etude.runs.run import RunFolder
from etude.tasks.dataset import DatasetTask

HERE = Path(__file__).stem
TARGET = 70  # held-out problems solved greedily, in percent
MILESTONES = 40, 50, 60, TARGET
WORDS, POOL, LARGE_POOL, HELD_OUT = 200, 256, 16_384, 300
PROMPTS, GROUP, RATE = 8, 8, 1e-3
MOST_COMPLETIONS = 600 * PROMPTS * GROUP
SMOLLM_TARGET = 80
OFFLINE_ATTEMPTS = 32  # as in open-instruct
TOKENS = [*map(str, range(10)), *(f"w{word}" for word in range(WORDS)), "=", "<end>"]


class Translate(DatasetTask):
    name: str = "translate"
    columns: ClassVar[tuple[str, ...]] = ("question", "answer")

    def question(self, row):
        return row["question"]

    def grade(self, completion, row):
        return Verdict.of(completion.split() == row["answer"].split())


def encode(rows):
    return torch.tensor(
        [[TOKENS.index(token) for token in f"{row['question']} {row['answer']}".split()] for row in rows]
    )


def answer_logprobs(model, ids):
    return model(ids[:, :-1], logits_to_keep=2).logits.log_softmax(-1).gather(-1, ids[:, -2:, None]).sum((1, 2))


class Oracle(Curriculum):
    """The posterior's weights over the whole pool, from exact pass rates under the run's latest checkpoint."""

    name: str = "oracle"
    run: str

    def build(self, problems, seed, group_size=GROUP):
        return OracleSelector(RunFolder(self.run), encode(problem.row for problem in problems), seed)


class OracleSelector(Selector):
    def __init__(self, run, ids, seed):
        self._run, self._ids, self._seed = run, ids, seed
        self._model = transformers.AutoModelForCausalLM.from_pretrained(run.path.parent / "model")
        self._saved, self._weights = None, None

    @torch.no_grad()
    def draw(self, count, step):
        if (saved := self._run.checkpoints.steps()[-1:]) != self._saved:
            if saved:
                self._model.load_state_dict(load_file(self._run.checkpoints.path(*saved) / "model.safetensors"))
            rates, settings = answer_logprobs(self._model, self._ids).double().exp().numpy(), Posterior()
            mixed = 1 - rates**GROUP - (1 - rates) ** GROUP
            self._saved, self._weights = saved, mixed**settings.sharpness * (1 - rates) ** settings.headroom + 1e-12
        shares = self._weights / self._weights.sum()
        return stream(self._seed, "oracle", step).choice(len(shares), count, replace=False, p=shares).tolist()

    def exclude(self, index):
        raise NotImplementedError("The study does not retire problems.")

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def prepare(folder, seed):
    """Writes the rows and the starting model. No held-out pair of words is trained on, by the teacher or by RL."""
    random = stream(seed, "translate")
    right = random.integers(10, size=WORDS)
    wrong = (right + random.integers(1, 10, size=WORDS)) % 10
    reliability = stats.beta.ppf((np.arange(WORDS) + 0.5) / WORDS, 0.75, 1)
    held_out, seen = np.split(random.permutation(list(itertools.product(range(WORDS), repeat=2))), [HELD_OUT])
    folder.mkdir(parents=True, exist_ok=True)
    for name, pairs in {"test": held_out, "pool": seen[:POOL], "large_pool": seen[:LARGE_POOL]}.items():
        rows = ({"question": f"w{a} w{b} =", "answer": f"{right[a]} {right[b]}"} for a, b in pairs)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    torch.manual_seed(seed)
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    special = {"bos_token_id": None, "eos_token_id": len(TOKENS) - 1}
    config = transformers.LlamaConfig(vocab_size=len(TOKENS), initializer_range=0.1, **shape, **special)
    model = transformers.LlamaForCausalLM(config)
    optimizer, steps = torch.optim.Adam(model.parameters(), fused=True), 1000
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        pairs = random.choice(seen, 128)
        taught = np.where(random.random(pairs.shape) < reliability[pairs], right[pairs], wrong[pairs])
        ids = np.column_stack([pairs + 10, np.full(len(pairs), TOKENS.index("=")), taught])
        optimizer.zero_grad()
        (-answer_logprobs(model, torch.tensor(ids)).mean()).backward()
        optimizer.step()

    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")


def common(folder, pool="pool"):
    task = {"name": f"{HERE}:Translate", "train": folder / f"{pool}.jsonl", "test": folder / "test.jsonl"}
    return {"task": task, "sampling": {"max_tokens": 2, "temperature": 1.0}, "sampler_batch": 512, "quiet": True}


def offline_pass(folder):
    """Makes the map, and returns its fitted prior."""
    settings = {"split": "train", "samples": OFFLINE_ATTEMPTS, "model": {"dtype": "float32"}, **common(folder)}
    results = etude.evaluate(folder / "model", out=folder / "offline", **settings)
    [ranked] = build_map(str(results.path), folder / "map.jsonl", MapSettings()).values()
    return ranked.prior


def curve(run):
    """Completions generated so far, those of dropped groups too, and the held-out accuracy, at each evaluation."""
    prompts, size = run.config["prompts_per_step"], run.config["group_size"]
    spent = [0, *itertools.accumulate(size * step.get("curriculum/sampled_groups", prompts) for step in run.metrics)]
    return [(spent[record["step"]], 100 * record["pass@1"]) for record in run.evals]


def cost(points, accuracy):
    """Where the curve, joined by straight lines, first reaches this accuracy. None if it never does."""
    for (before, low), (after, high) in itertools.pairwise(points):
        if high >= accuracy:
            return round(before + (after - before) * max(accuracy - low, 0) / ((high - low) or 1))
    return None


def train_to_target(out, stride=40, **settings):
    """The rate is constant, so a run that is lengthened is the run that would have been."""
    steps = etude.Run(out).config["steps"] if RunFolder(out).has_begun else stride
    while True:
        run = etude.train(out=out, steps=steps, **settings)
        if cost(points := curve(run), TARGET) is not None or points[-1][0] >= MOST_COMPLETIONS:
            return run
        steps += stride


def cell(folder, seed, name, curriculum, pool="pool"):
    settings = {
        "seed": seed,
        "prompts_per_step": PROMPTS,
        "group_size": GROUP,
        "checkpoint_every": 4 if name == "oracle" else 1000,
        "model": {"name": folder / "model", "lora": False, "dtype": "float32"},
        "optimizer": {"lr": RATE},
        "eval": {"every": 20, "problems": HELD_OUT},
        "curriculum": curriculum,
    }
    run = train_to_target(folder / name, **settings, **common(folder, pool))
    figures = {accuracy: cost(curve(run), accuracy) for accuracy in MILESTONES}
    figures |= {"start": round(curve(run)[0][1], 1), "end": round(curve(run)[-1][1], 1)}
    figures["spent"] = curve(run)[-1][0]
    figures["flat"] = round(fmean(step["no_signal"] for step in run.metrics), 2)
    print(seed, name, figures, flush=True)
    return figures


def study(folder, seed, is_brief):
    if not (folder / "model" / "model.safetensors").exists():
        prepare(folder, seed)
    if is_brief:
        return {name: cell(folder, seed, name, name) for name in ("shuffle", "posterior")}
    prior = offline_pass(folder)
    schedule = {"bootstrap_steps": 40, "warmup_steps": 40, "total_steps": 360}  # the base preset, for 400 steps
    curricula = {
        "shuffle": "shuffle",
        "refill": {"name": "shuffle", "refill": True},
        "buckets": {"name": "buckets", "map": folder / "map.jsonl", **schedule},
        "posterior": "posterior",
        "oracle": {"name": f"{HERE}:Oracle", "run": str(folder / "oracle")},
    }
    cells = {name: cell(folder, seed, name, curriculum) for name, curriculum in curricula.items()}
    offline = POOL * OFFLINE_ATTEMPTS
    cells["buckets_with_offline_pass"] = {key: (own := cells["buckets"][key]) and own + offline for key in MILESTONES}
    for name in ("shuffle", "posterior"):
        cells[f"large_pool_{name}"] = cell(folder, seed, f"large_pool_{name}", name, "large_pool")
    return {"prior": {"alpha": round(prior.alpha, 3), "beta": round(prior.beta, 3)}, **cells}


def smollm(folder):
    """One seed of the quickstart, on a pool small enough to be seen several times."""
    settings = {"recipe": "quickstart", "task": {"train_size": 64}, "eval": {"every": 10, "problems": 200}}
    settings |= {"optimizer": {"lr": 4e-4, "schedule": "constant"}, "quiet": True}
    cells = {}
    for name in ("shuffle", "posterior"):
        run = etude.train(out=folder / name, steps=40, curriculum=name, **settings)
        flat = round(fmean(step["no_signal"] for step in run.metrics), 2)
        cells[name] = {"completions": cost(curve(run), SMOLLM_TARGET), "flat": flat, "curve": curve(run)}
    shuffle, posterior = ([own["completions"]] for own in cells.values())
    spent = [cells["shuffle"]["curve"][-1][0]]
    return {"target": SMOLLM_TARGET, **cells, "saving": saving(shuffle, posterior, spent)}


def saving(baseline, other, spent):
    """The ratio of the seeds' totals. A baseline that fell short counts what it `spent`, which gives a lower bound."""
    costs = [most if own is None else own for own, most in zip(baseline, spent, strict=True)]
    return None if None in other else round(sum(costs) / (sum(other) or 1), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/curricula"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--brief", action="store_true", help="Compare only shuffle and posterior.")
    parser.add_argument("--smollm", action="store_true", help="Run the one try with SmolLM2-135M-Instruct instead.")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if arguments.smollm:
        print(json.dumps(smollm(arguments.out / "smollm")))
        return
    studies = [study(arguments.out.absolute() / f"seed-{seed}", seed, arguments.brief) for seed in arguments.seeds]
    cells = {name: {key: [each[name][key] for each in studies] for key in own} for name, own in studies[0].items()}

    def over(baseline, name, accuracy=TARGET):
        if name not in cells:
            return None
        return saving(cells[baseline][accuracy], cells[name][accuracy], cells[baseline]["spent"])

    savings = {
        "saving_by_accuracy": {accuracy: over("shuffle", "posterior", accuracy) for accuracy in MILESTONES},
        "oracle_saving": over("shuffle", "oracle"),
        "large_pool_saving": over("large_pool_shuffle", "large_pool_posterior"),
        "saving_is_lower_bound": None in cells["shuffle"][TARGET],
        "saving": over("shuffle", "posterior"),
    }
    print(json.dumps({"seeds": arguments.seeds, "target": TARGET, **cells, **savings}))


if __name__ == "__main__":
    main()
