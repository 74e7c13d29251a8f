"""Each warning, on a real run that was made to have its fault."""

import zlib

import pytest

import etude
from etude import Verdict
from etude.core.environment import Environment
from etude.report.diagnosis import TITLES, Diagnosis


def scattered(completion, row):
    return zlib.crc32(completion.encode()) % 2


def solves_half(completion, row):
    return "a" in completion and row["prompt"][-1] in "024"


def pays_for_letters(completion, row):
    return Verdict(False, completion.count("a"))


def breaks_at_times(completion, row):
    return 1 / (zlib.crc32(completion.encode()) % 4)


class Flaky(Environment):
    def __init__(self, row):
        self.row = row

    async def grade(self, text, tokens):
        return Verdict.of(bool(breaks_at_times(text, self.row)))


FAULTY = {
    "no_signal": {"reward": lambda completion, row: 0},
    "empty": {
        "reward": scattered,
        "objective": {"mask_truncated": True},
        "sampling": {"max_tokens": 1, "temperature": 0.3},
    },
    "truncation": {"reward": scattered, "steps": 20, "sampling": {"max_tokens": 2}, "optimizer": {"lr": 1e-4}},
    "entropy_collapse": {"reward": solves_half, "steps": 20, "model": {"lora": False}, "optimizer": {"lr": 0.2}},
    "mismatch": {"reward": scattered, "max_lag": 2, "optimizer": {"lr": 0.05}},
    "gamed_reward": {"reward": pays_for_letters, "steps": 16},
    "verifier_errors": {"reward": breaks_at_times},
    "crashes": {
        "task": {"name": "agent", "world": f"{__file__}:Flaky"},
        "rows": [{"prompt": "one"}, {"prompt": "two"}],
    },
    "crashes_scored": {
        "task": {"name": "agent", "world": f"{__file__}:Flaky", "limits": {"crash_is_failure": True}},
        "rows": [{"prompt": "one"}, {"prompt": "two"}],
    },
    "long_prompts": {"rows": [{"prompt": "x" * 300}, {"prompt": "short"}]},
    "nonfinite": {"reward": lambda completion, row: 1e38 * scattered(completion, row), "objective": "dr_grpo"},
}


def train(recipe, **settings):
    usual = {"steps": 5, "checkpoint_every": 100, "sampler_batch": 16, "eval": False}
    return etude.train(recipe, out=recipe.parent / "run", **usual | settings)


@pytest.mark.parametrize("name", [name for name in TITLES if name != "tools"])  # see test_tools.py
def test_a_faulty_run_gets_its_warning_in_the_terminal_and_on_the_page(recipe, capsys, name):
    run = train(recipe, **FAULTY[name])
    shown, faults = capsys.readouterr().err, Diagnosis.of(run.metrics, len(run.metrics)).faults
    assert name in faults
    assert shown.count("warning: ") == len(faults)
    first = Diagnosis.of(run.metrics[: faults[name].first_step], len(run.metrics)).faults[name]
    assert f"warning: {first.advice}" in shown
    assert f'"title":"{TITLES[name]}"' in run.report().read_text()


def test_a_run_that_masters_its_task_gets_none(recipe):
    run = train(recipe, reward=lambda completion, row: completion.endswith("a") or len(completion) < 6, steps=25)
    assert min(step["pass_rate"] for step in run.metrics[-5:]) > 0.8 > run.metrics[0]["pass_rate"]
    assert Diagnosis.of(run.metrics, 25).faults == {}


def test_a_resumed_run_remembers_how_it_began(recipe, capsys):
    train(recipe, **FAULTY["gamed_reward"] | {"steps": 14})
    capsys.readouterr()
    train(recipe, **FAULTY["gamed_reward"])
    assert "warning: Reward rose from" in capsys.readouterr().err


def test_one_hard_problem_does_not_make_a_solved_task_look_collapsed():
    def faults(rates):
        opening = [{"pass_rate": 0.1, "no_signal": 0.2, "entropy": 0.8}] * 5
        steps = opening + [{"pass_rate": rate, "no_signal": 0.8, "entropy": 0.02} for rate in rates]
        return list(Diagnosis.of(({"step": n, **step} for n, step in enumerate(steps, 1)), 100).faults)

    assert faults([0.97] * 20 + [0.5] + [0.97] * 5) == []
    assert faults([0.97] * 20 + [0.5] * 5) == ["entropy_collapse"]


@pytest.mark.parametrize(("ending", "key"), [("context_full", "model.context"), ("max_tokens", "sampling.max_tokens")])
def test_the_advice_on_truncation_names_the_limit_that_was_met(ending, key):
    steps = [{"step": n, "truncated": 1.0, f"endings/{ending}": 1.0} for n in range(1, 11)]
    assert f"Raise {key}" in Diagnosis.of(steps, 100).faults["truncation"].advice


def test_perfect_steps_are_a_fault_only_once_they_last():
    rates = [0.2] * 5 + [1.0] * 25 + [0.8] * 5
    steps = [
        {"step": n, "pass_rate": rate, "no_signal": rate, "grad_norm": 1 - rate} for n, rate in enumerate(rates, 1)
    ]
    diagnosis = Diagnosis.of(steps, 100)
    assert [(fault.name, fault.first_step, fault.last_step) for fault in diagnosis.faults.values()] == [
        ("no_signal", 25, 30)
    ]
    assert diagnosis.lasting() == []
