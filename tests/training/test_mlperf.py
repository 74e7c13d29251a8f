"""The MLPerf recipes, judged by MLCommons' own checker."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import etude
from etude import EtudeError
from etude.config.recipes import read_recipe, shipped_recipes
from etude.core.distributed import SINGLE_PROCESS
from etude.inference.local import local_sampler
from etude.report.accuracy import accuracy_by_domain
from etude.runs.attempts import attempt_record
from etude.runs.run import RunFolder, locate_model
from etude.tasks.named.bugs import Bugs
from etude.training.logger import Mllog
from etude.training.recipe import Recipe
from tests import tiny
from tests.sandbox.fixtures import bubblewrap  # noqa: F401

VECTORS = json.loads((Path(__file__).parents[1] / "fixtures/grpo-loss.json").read_text())


def complaints(folder):
    """The keys that the checker faults in a run's log."""
    command = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--usage", "training", "--ruleset", "6.1.0"]
    done = subprocess.run([*command, "mlperf.log"], cwd=folder, capture_output=True, text=True)
    keys = set(re.findall(r"(?:CHECK for|occurrence of|Failed checks for) '?(\w+)", done.stderr))
    assert bool(keys) == bool(done.returncode), done.stderr
    return keys


def events(folder):
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in (folder / "mlperf.log").read_text().splitlines()]


def supplied_run(folder, name, ids):
    """The log of a run whose first evaluation falls short and whose second meets the target."""
    recipe = Recipe.resolve(read_recipe(name))
    log, accuracies = Mllog(recipe, RunFolder(folder), SINGLE_PROCESS, 700, len(ids)), [0.72, 0.66]
    for step in range(1, recipe.steps + 1):
        log.step_begins(step)
        log.step_ends({"step": step, "loss": 0, "reward": 0.3, "grad_norm": 0.1, "seconds": 9, "rollout_seconds": 7})
        if recipe.eval.is_due(step):
            log.evaluation_begins(step)
            log.evaluation_ends(step, accuracy := accuracies.pop())
            if accuracy >= recipe.eval.target:
                return log.stop(step, met_target=True)
    return None


@pytest.mark.parametrize("batch", [256, 512, 1024])
def test_the_checker_accepts_the_full_recipes_with_251_validation_tasks(tmp_path, batch):
    supplied_run(tmp_path, f"mlperf-grpo-{batch}", [f"task-{number}" for number in range(251)])
    assert complaints(tmp_path) == set()


@pytest.mark.parametrize("batch", [256, 512, 1024])
def test_the_full_recipes_have_the_rules_time_limits_and_keep_every_evaluated_step(batch):
    recipe = Recipe.resolve(read_recipe(f"mlperf-grpo-{batch}"))
    task = recipe.task
    assert (task.agent.command_seconds, task.test_seconds.train, task.test_seconds.test) == (60, 60, 60)
    assert task.limits.seconds == 1800
    assert recipe.keep_checkpoints > recipe.steps - recipe.eval.first


def test_the_settings_are_those_of_the_references_log_but_for_its_older_lists_of_tasks(tmp_path, shared):
    supplied_run(tmp_path, "mlperf-grpo-256", (shared / "data/mlperf/current/val-instance-ids.txt").read_text().split())
    assert complaints(tmp_path) == set()

    lines = (shared / "data/mlperf/gbs256-seed1.mllog").read_text().splitlines()
    reference = {event["key"]: event["value"] for event in (json.loads(line.partition(" ")[2]) for line in lines)}
    ours = {event["key"]: event["value"] for event in events(tmp_path)}
    differing = {key for key in ours.keys() & reference.keys() if ours[key] != reference[key]}
    of_the_system = r"submission_(org|platform|status)|\w+_parallelism|gradient_accumulation_steps|cache_clear"
    of_the_run = {"seed", "tracked_stats", "eval_accuracy", "opt_learning_rate_decay_steps"}
    of_the_lists = {"train_samples", "eval_samples"}
    assert {key for key in differing if not re.fullmatch(of_the_system, key)} == of_the_run | of_the_lists


@pytest.mark.parametrize("name", shipped_recipes())
def test_only_the_mlperf_recipes_count_a_crash_as_a_failure(name):
    limits = read_recipe(name).get("task", {}).get("limits", {})
    assert limits.get("crash_is_failure", False) == name.startswith("mlperf")


@pytest.mark.parametrize("case", VECTORS["pass_metrics"])
def test_pass_rates_match_nemo_rl(case):
    k, problem = case["k"], tiny.group([]).problem
    attempts = [
        attempt_record(problem, place % k, tiny.rollout(float(reward > 0)), None) | {"problem": place // k}
        for place, reward in enumerate(case["rewards"])
    ]
    [figures] = accuracy_by_domain(attempts)
    expected = {name.partition("[")[0]: value for name, value in case["expect"].items()}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_a_run_ends_at_the_first_evaluation_that_meets_its_target(recipe):
    (recipe.parent / "reward.py").write_text("def vowels(completion, row):\n    return 'a' in completion\n")
    schedule = {"first": 2, "every": 1, "samples": 4, "temperature": 1, "metric": "pass^4", "target": 0.5}
    settings = {"steps": 40, "eval": schedule, "mllog": True, "out": recipe.parent / "run", "quiet": True}
    settings |= {"checkpoint_every": 40, "keep_checkpoints": 40}
    run = etude.train(recipe, **settings)

    *short, last = run.evals
    assert [record["step"] for record in run.evals] == list(range(2, len(run.metrics) + 1))
    assert max(record["pass^4"] for record in short) < 0.5 <= last["pass^4"]
    assert RunFolder(run.path).checkpoints.steps() == [record["step"] for record in run.evals]
    logged = events(run.path)
    assert [own["value"] for own in logged if own["key"] == "eval_accuracy"] == [own["pass^4"] for own in run.evals]
    ending = ["block_start", "tracked_stats", "block_stop", "eval_start", "eval_accuracy", "eval_stop", "run_stop"]
    assert [event["key"] for event in logged[-7:]] == ending
    times = {event["key"]: event["time_ms"] for event in logged}
    assert times["block_start"] < times["run_stop"] <= times["eval_start"]
    assert logged[-1]["metadata"].items() >= {"status": "success", "samples_count": 16 * last["step"]}.items()

    assert etude.train(recipe, **settings).metrics == run.metrics
    assert events(run.path) == logged


@pytest.mark.usefixtures("bubblewrap")
def test_a_tiny_qwen3_5_moe_calls_a_tool_in_the_mini_recipe_and_its_routers_stay(tmp_path):
    (tmp_path / "luck.py").write_text(
        "from dataclasses import replace\n"
        "from etude.tasks.named.bugs import Bugs\n"
        "class Lucky(Bugs):\n"
        '    """Teaches the first call and then noise, and pays by luck: this model is too young to repair."""\n'
        "    def transcript(self, problem):\n"
        "        return [*super().transcript(problem)[:2], {'role': 'assistant', 'content': problem.id[:8]}]\n"
        "    def environment(self, problem):\n"
        "        made = super().environment(problem)\n"
        "        async def grade(text, tokens, own=made.grade):\n"
        "            return replace(await own(text, tokens), score=sum(tokens) % 7 / 7)\n"
        "        made.grade = grade\n"
        "        return made\n"
    )
    task = read_recipe("mlperf-grpo-mini")["task"] | {"name": f"{tmp_path}/luck.py:Lucky", "blind": 0}
    run = etude.train(
        "mlperf-grpo-mini",
        model={"scratch": {"causal": "qwen3_5_moe", "width": 32, "layers": 2}, "freeze_router": True},
        task=task | {"generate": {"train": 16, "test": 2}, "limits": task["limits"] | {"turns": 2}},
        steps=2,
        prompts_per_step=2,
        group_size=3,
        sampling={"max_tokens": 24},
        stages={"sft": {"steps": 50, "prompts_per_step": 2, "optimizer": {"lr": 0.02}, "eval": False}},
        out=tmp_path / "run",
        quiet=True,
    )
    told = [attempt["transcript"][1] for step in (1, 2) for attempt in RunFolder(run.path).rollouts(step)]
    files = {problem.row["source"] for problem in Bugs(generate={"train": 16, "test": 2}).problems("train")}
    assert sum(message["role"] == "tool" and message["content"] in files for message in told) > len(told) / 2
    # The learner scores each episode in a row of its own, from no state. The sampler kept, split and joined caches.
    assert all(step["sampler_gap"] < 1e-4 < step["grad_norm"] and step["endings/max_turns"] for step in run.metrics)
    before, after = (
        tiny.policy(name, lora=False).trained for name in (str(run.path / "start"), locate_model(str(run.path)))
    )
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {f"model.layers.{layer}.mlp.gate.weight" for layer in range(2)}
    assert complaints(run.path) == {"max_sequence_length", "eval_samples", "eval_accuracy"}


def test_the_blind_teacher_skips_the_file_in_its_share_of_transcripts_and_is_then_mostly_wrong():
    careful, hasty = (Bugs(generate={"train": 300, "test": 1}, blind=share) for share in (0, 0.6))
    pairs = [(careful.transcript(problem), hasty.transcript(problem)) for problem in careful.problems("train")]
    is_right = [own == full[2:] for full, own in pairs if own != full]
    assert (len(is_right) / len(pairs), sum(is_right) / len(is_right)) == pytest.approx((0.6, 0.2), abs=0.08)


def test_in_lockstep_a_resumed_run_equals_an_unbroken_one_however_long_its_turns_take(recipe):
    (recipe.parent / "world.py").write_text(
        "import asyncio, random\n"
        "from etude.core.environment import Environment, Observation\n"
        "from etude.core.records import Verdict\n"
        "class Slow(Environment):\n"
        "    def __init__(self, row): ...\n"
        "    async def respond(self, text):\n"
        "        await asyncio.sleep(random.SystemRandom().random() / 50)\n"
        "        return Observation(text[:3], ends='b' in text)\n"
        "    async def grade(self, text, tokens):\n"
        "        return Verdict('a' in text, len(set(text)))\n"
    )
    limits = {"turns": 3, "at_once": 6, "lockstep": True}
    task = {"name": "agent", "train": recipe.parent / "rows.jsonl", "world": f"{recipe.parent}/world.py:Slow"}
    settings = {"task": task | {"limits": limits}, "objective": {"correction": True}, "eval": False, "quiet": True}
    for name, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        run = etude.train(recipe, out=recipe.parent / name, steps=steps, **settings)
    assert all(step["grad_norm"] and step["agent/turns"] > 1 for step in run.metrics)
    whole, parts = (
        Path(locate_model(str(recipe.parent / name)), "adapter_model.safetensors") for name in ("whole", "parts")
    )
    assert whole.read_bytes() == parts.read_bytes()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_moe_text"])
def test_a_frozen_router_computes_in_float32_for_the_trainer_and_the_sampler(model, kind, lora):
    policy = tiny.policy(model(kind), lora=lora, dtype="bfloat16", freeze_router=True)
    seen = []
    router = policy.network.module.get_submodule("model.layers.0.mlp.gate")
    router.register_forward_hook(lambda module, inputs, output: seen.append((module is router, output[0].dtype)))
    policy.score([tiny.view((4, 5), (6, 7))])[0].logprobs.sum().backward()
    tiny.sample(local_sampler(policy, 2), [(4, 5)], max_tokens=2)
    assert set(seen) == {(True, torch.float32), (False, torch.float32)}
    assert router.weight.grad is None


def test_settings_that_would_do_nothing_are_refused(model, recipe):
    with pytest.raises(EtudeError, match="no router"):
        tiny.policy(model(), freeze_router=True)
    with pytest.raises(EtudeError, match="metric must be one of: pass@1"):
        etude.train(recipe, eval={"metric": "pass@4"})
