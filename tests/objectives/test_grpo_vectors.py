"""Every advantage and loss that NeMo-RL and TRL gave for the fixture's batches."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from etude.core.advantages import Advantage
from etude.core.decoding import Decoding
from etude.core.records import Finish
from etude.core.views import Parameters
from etude.models.readout import Scores
from etude.objectives.objective import Objective
from tests import tiny

VECTORS = json.loads((Path(__file__).parents[1] / "fixtures/grpo-loss.json").read_text())
WIDE = {"name": "clip", "high": 0.28}
NEMO = {"name": "mlperf", "correction": False, "mask_truncated": False, "max_mismatch": False, "on_policy": False}
SETTINGS = {
    "nemo/mlperf": "mlperf",
    "nemo/mlperf_all_truncated": "mlperf",
    "nemo/mlperf_flat_rewards": "mlperf",
    "nemo/mlperf_no_error_mask": {"name": "mlperf", "max_mismatch": False},
    "nemo/mlperf_wide_band": {"name": "mlperf", "correction": {"low": 0.8, "high": 1.5}},
    "nemo/clip_token": NEMO,
    "nemo/clip_sequence_mean": NEMO | {"reduction": "sequence"},
    "nemo/dual_clip": NEMO | {"surrogate": {"dual": 3}},
    "nemo/is_untruncated": NEMO | {"correction": {"mode": "truncate", "low": 0, "high": False}},
    "nemo/tis": NEMO | {"correction": {"mode": "truncate", "low": 0, "high": 2}},
    "nemo/icepop": NEMO | {"correction": {"mode": "mask", "low": 0.5, "high": 5}},
    "nemo/gspo": NEMO | {"reduction": "sequence", "surrogate": {"ratio": "sequence"}},
    "nemo/cispo": NEMO | {"surrogate": {"name": "clipped_weight", "low": 0.2, "high": 0.28}},
    "nemo/reinforce": NEMO | {"surrogate": "reinforce"},
    "nemo/kl_k3": NEMO | {"kl": {"sampled_from": "current"}},
    "nemo/kl_k3_on_policy_approx": NEMO
    | {"kl": {"sampled_from": "sampler"}, "correction": {"mode": "truncate", "low": 0, "high": False}},
    "trl/grpo": "grpo",
    "trl/grpo_kl": {"name": "grpo", "kl": True},
    "trl/grpo_kl_bias_corrected": {"name": "grpo", "kl": {"sampled_from": "old"}},
    "trl/grpo_on_policy": {"name": "grpo", "on_policy": True},
    "trl/bnpo": {"name": "grpo", "reduction": "token"},
    "trl/dr_grpo": "dr_grpo",
    "trl/dapo": "dapo",
    "trl/gspo": "gspo",
    "trl/gspo_wide_clip": {"name": "gspo", "surrogate": {"low": 0.2, "high": 0.28}},
    "trl/cispo": {"name": "cispo", "surrogate": {"high": 0.28}},
    "trl/dapo_token_truncate": {"name": "dapo", "correction": True},
}


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual, expected, **VECTORS["tolerance"])


def in_groups(rollouts, size):
    return [tiny.group(rollouts[first : first + size], first) for first in range(0, len(rollouts), size)]


@pytest.mark.parametrize("case", VECTORS["advantages"], ids=lambda case: case["name"])
def test_advantages(case):
    config = case["config"]
    if "scale_rewards" in config:
        advantage = Advantage(scale=config["scale_rewards"])
    else:
        baseline = "leave_one_out" if config["use_leave_one_out_baseline"] else "mean"
        advantage = Advantage(baseline=baseline, scale="group" if config["normalize_rewards"] else "none", epsilon=1e-6)
    groups = advantage.assign(in_groups(case["rewards"], case["group_size"]))
    assert_matches([value for group in groups for value in group.advantages], case["expect"]["advantages"])


@pytest.mark.parametrize("case", VECTORS["losses"], ids=lambda case: case["name"])
def test_losses_and_gradients(case):
    batch, objective, decoding = (
        VECTORS["batches"][case["batch"]],
        Objective.parse(SETTINGS[case["name"]]),
        Decoding(max_tokens=8),
    )
    rollouts = [
        tiny.rollout(
            reward,
            tokens=(0,) * len(mask),
            prompt=(row,),
            sampled=list(map(bool, mask)),
            trained=list(map(bool, mask)),
            logprobs=batch["gen_logp"][row],
            finish=Finish.MAX_TOKENS if batch["truncated"][row] else Finish.STOP,
        )
        for row, (reward, mask) in enumerate(zip(batch["rewards"], batch["token_mask"], strict=True))
    ]
    current = torch.tensor(batch["logp"], requires_grad=True)
    logprobs = {
        Parameters.CURRENT: current,
        Parameters.OLD: torch.tensor(batch["old_logp"]),
        Parameters.REFERENCE: torch.tensor(batch["ref_logp"]),
    }
    groups = objective.credit(in_groups(rollouts, batch["group_size"]), decoding)
    [update] = objective.updates(groups, decoding, np.random.default_rng(0))
    parts = [
        term.loss({view: Scores(logprobs[view.parameters][view.prompt[0], view.positions]) for view in term.views})
        for term in update
    ]
    count = sum(part.count for part in parts)
    loss = (0 * current.sum() + sum(part.total for part in parts)) / max(count, 1)
    loss.backward()

    expected = case["expect"]
    assert_matches([value for group in groups for value in group.advantages], expected["advantages"])
    assert_matches(loss.item(), expected["loss"])
    assert_matches(current.grad, expected["grad_logp"])
    if "valid_tokens" in expected:
        assert count == expected["valid_tokens" if objective.reduction == "token" else "valid_seqs"]
