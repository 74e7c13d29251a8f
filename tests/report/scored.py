"""A task with rewards of each kind, and short runs on it."""

import zlib
from dataclasses import replace

import etude
from etude.core.records import Problem, Success, Verdict
from etude.tasks.task import Task


def bare(score):
    return Verdict(score == 1, score, success=Success.INFERRED if 0 <= score <= 1 else Success.UNKNOWN)


def coin(text, sides=2):
    return zlib.crc32(text.encode()) % sides


def weighted(text):
    """Never above 0, and higher for more a's."""
    rewards = {"letters": float(text.count("a")), "cost": -5.0}
    return replace(bare(rewards["letters"] + 2 * rewards["cost"]), rewards=rewards)


REWARDS = {
    "binary": lambda text: bare(float(coin(text))),
    "rubric": lambda text: bare(0.3 * coin(text, 4)),
    "weighted": weighted,
    "clashing": lambda text: Verdict(False, 0, dict.fromkeys(("reward", "pass_rate", "draw_share", "length"), 7.0)),
    "flaky": lambda text: (
        Verdict.broken("The judge is down.") if coin(text, 4) == 0 else Verdict.of(bool(coin(text, 3)))
    ),
}


class Scored(Task):
    reward: str
    domain: str = "notes"

    def problems(self, split):
        return [Problem(f"{split}{number}", self.domain, f"{split} {number}", {}) for number in range(24)]

    def verify(self, problem, completion, tokens=()):
        return REWARDS[self.reward](completion)


def task(reward, **settings):
    return {"name": f"{__name__}:Scored", "reward": reward, **settings}


def train(model, out, task, **settings):
    usual = {
        "steps": 2,
        "prompts_per_step": 2,
        "group_size": 8,
        "sampling": {"max_tokens": 8},
        "optimizer": {"lr": 0.01},
    }
    return etude.train(
        model={"name": model, "device": "cpu", "dtype": "float32"}, task=task, out=out, **usual | settings
    )
