"""d1 and masked SFT against their authors' code, on the fixture's toy denoiser."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from etude.core.blocks import Denoising
from etude.core.decoding import Decoding
from etude.core.views import MASK, Parameters, View
from etude.models.readout import Scores
from etude.objectives.estimators import BernoulliElbo
from etude.objectives.objective import Objective
from tests import tiny

VECTORS = json.loads((Path(__file__).parents[1] / "fixtures/diffusion-objectives.json").read_text())
CASES = [case for case in VECTORS["cases"] if case["objective"] in ("d1", "sft")]


def toy(name):
    return {key: torch.tensor(value, requires_grad=True) for key, value in VECTORS["denoiser"]["params"][name].items()}


def score(parameters, view):
    shown = torch.tensor([VECTORS["mask_id"] if token == MASK else token for token in view.prompt + view.tokens])
    places = torch.arange(len(shown))
    logits = parameters["U"][: len(shown)] + (1 / (1 + (places[:, None] - places).abs())) @ parameters["W"][shown]
    return Scores((logits[len(view.prompt) :] / view.temperature).log_softmax(-1)[view.positions, view.targets])


def rollout(sequence, prompt_length, reward=1):
    prompt, canvas = tuple(map(int, sequence[:prompt_length])), tuple(map(int, sequence[prompt_length:]))
    length = canvas.index(VECTORS["eos_id"]) + 1 if VECTORS["eos_id"] in canvas else len(canvas)
    return tiny.rollout(reward, canvas[:length], prompt, extras={Denoising: Denoising.given(canvas, 4)})


class Scripted:
    """Stands in for a random stream, and gives the draws that make the fixture's views."""

    def __init__(self, draws):
        self._draws = iter(draws)

    def random(self, size=None):
        return next(self._draws)


def hides(text):
    return np.array([-1.0 if int(digit) == VECTORS["mask_id"] else 2.0 for digit in text])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_losses_and_gradients(case):
    inputs, hyper, [views] = case["inputs"], case["hyper"], case["inputs"]["views"]
    if case["objective"] == "sft":
        objective = Objective.parse("sft").suited_to(denoises=True)
        lengths = inputs["prompt_lengths"]
        groups = [tiny.group([each]) for each in map(rollout, inputs["sequences"], lengths)]
        draws = itertools.chain(*zip(inputs["u"], map(lambda v, n: hides(v[n:]), views, lengths), strict=True))
    else:
        objective = Objective.parse(
            {
                "name": "d1",
                "advantage": {"scale": "group"} if hyper["advantage"] == "zscore" else {},
                "surrogate": {"low": hyper["epsilon"], "high": hyper["epsilon"]},
                "kl": {"beta": hyper["beta"]} if hyper["beta"] else False,
            }
        )
        rollouts = list(map(rollout, inputs["sequences"], [3] * 8, inputs["rewards"]))
        groups, draws = [tiny.group(rollouts[:4]), tiny.group(rollouts[4:])], (hides(view[:3]) for view in views)

    random, decoding, current = Scripted(draws), Decoding(temperature=0.9), toy("cur")
    weights = {
        Parameters.CURRENT: current,
        Parameters.OLD: toy(inputs.get("old_params") or "cur"),
        Parameters.REFERENCE: toy("ref"),
    }
    terms = [term for group in objective.credit(groups, decoding) for term in objective.terms(group, decoding, random)]
    parts = [term.loss({view: score(weights[view.parameters], view) for view in term.views}) for term in terms]
    loss = sum(part.total for part in parts) / sum(part.count for part in parts)
    loss.backward()

    for name, actual in (("loss", loss.item()), ("grad_U", current["U"].grad), ("grad_W", current["W"].grad)):
        expected = np.array(case["expected"][name])
        np.testing.assert_allclose(
            actual[: len(expected)] if expected.ndim else actual, expected, **VECTORS["tolerance"]
        )


def test_the_elbo_estimates_mean_matches_enumeration():
    row, parameters, random = rollout("1234567", 3), toy("cur"), np.random.default_rng(0)
    exact = 0
    for order in itertools.permutations(range(4)):  # the ELBO is the mean log-likelihood over orders of unmasking
        for step, place in enumerate(order):
            shown = tuple(token if index in order[:step] else MASK for index, token in enumerate(row.tokens))
            exact += score(parameters, View(row.prompt, shown, (place,), (row.tokens[place],))).logprobs.item() / 24
    scores = functools.cache(lambda view: score(parameters, view).logprobs.detach())
    estimates = (BernoulliElbo().estimate(row, 1.0, random) for _ in range(8000))
    totals = [each.combine(list(map(scores, each.views))).sum().item() if each.views else 0 for each in estimates]
    assert np.mean(totals) == pytest.approx(exact, rel=0.04)


def test_d1_masks_its_share_of_the_prompt_afresh_for_each_update_and_alike_for_all_weights():
    objective, row = Objective.parse({"name": "d1", "epochs": 3}), "1" * 2000 + "2388"
    groups = objective.credit([tiny.group([rollout(row, 2000, 0), rollout(row, 2000, 1)])], Decoding())
    terms = [term for update in objective.updates(groups, Decoding(), np.random.default_rng(0)) for term in update]
    assert all(len(term.views) == 3 and len({view.under(Parameters.OLD) for view in term.views}) == 1 for term in terms)
    assert len({term.views[0].prompt for term in terms}) == 6
    assert np.mean([np.array(term.views[0].prompt) == MASK for term in terms]) == pytest.approx(0.15, abs=0.01)
