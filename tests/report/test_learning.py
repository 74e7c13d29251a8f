import random

import pytest

from etude.report.accuracy import accuracy_by_domain
from etude.report.learning import is_it_learning

USUAL = {"sample": 0, "error": None, "finish": "stop", "length": 1, "passes": 1, "metrics": {}}


def verdict(score):
    return {"correct": score == 1, "score": score} | ({} if score in (0, 1) else {"success": "unknown"})


def judge(*evaluations, keep_rollouts=True):
    """Each evaluation gives, for each domain, whether each problem was solved, or its reward."""
    attempts_at, evals = [], []
    for step, domains in enumerate(evaluations):
        attempts = [
            {"domain": domain, "problem": str(number), **USUAL, **verdict(right)}
            for domain, outcomes in domains.items()
            for number, right in enumerate(outcomes)
        ]
        attempts_at.append(attempts if keep_rollouts else [])
        evals += [{"step": step, **figures} for figures in accuracy_by_domain(attempts)]
    return is_it_learning(evals, attempts_at.__getitem__)


def test_pairing_finds_a_small_gain_that_two_separate_intervals_would_miss():
    before, after = {"sums": [1] * 100 + [0] * 100}, {"sums": [1] * 112 + [0] * 88}
    paired = judge(before, after)
    assert paired.answer == "yes"
    # Bonett and Price: 13 gains and 1 loss in 202.
    assert (paired.overall.low, paired.overall.high) == pytest.approx((0.0240, 0.0948), abs=1e-4)
    assert judge(before, after, keep_rollouts=False).answer == "unclear"


@pytest.mark.parametrize(
    ("evaluations", "answer"),
    [([], "unknown"), ([[0, 1]], "unknown"), ([[0, 0], [1, 1]], "unclear"), ([[1] * 20, [0] * 20], "worse")],
)
def test_the_answer_claims_no_more_than_the_problems_show(evaluations, answer):
    assert judge(*({"sums": outcomes} for outcomes in evaluations)).answer == answer


def test_domains_count_alike_and_one_that_fell_is_named():
    learning = judge({"a": [0] * 300, "b": [1] * 50}, {"a": [1] * 300, "b": [1] * 35 + [0] * 15})
    assert (learning.answer, learning.overall.after) == ("yes", 0.85)
    assert learning.sentence.endswith("It fell on b.")


def test_a_peak_that_was_lost_is_named():
    learning = judge(*({"sums": [1] * right + [0] * (100 - right)} for right in (10, 90, 50)))
    assert learning.answer == "yes"
    assert learning.sentence.endswith("It has fallen from 90.0% at step 1.")


def test_the_interval_covers_the_true_change_as_often_as_it_says():
    generator, covered = random.Random(0), 0
    for _ in range(200):
        chances = [generator.uniform(0, 0.9) for _ in range(60)]
        before, after = ({"sums": [generator.random() < own + gain for own in chances]} for gain in (0, 0.1))
        change = judge(before, after).overall
        covered += change.low <= 0.1 <= change.high
    assert 184 <= covered < 200


@pytest.mark.parametrize("scale", [0.001, 100])
def test_a_change_in_reward_is_covered_too_and_two_problems_prove_nothing(scale):
    generator, covered = random.Random(0), 0
    for _ in range(100):
        levels = [generator.gauss(-3, 1) for _ in range(60)]
        before, after = ({"notes": [scale * generator.gauss(own + gain, 1) for own in levels]} for gain in (0, 0.5))
        change = judge(before, after).overall
        covered += change.low <= 0.5 * scale <= change.high
    assert covered >= 92
    assert judge({"notes": [-3 * scale] * 2}, {"notes": [-2 * scale] * 2}).answer == "unclear"
    assert judge({"notes": [-3 * scale] * 20}, {"notes": [-2 * scale] * 20}).answer == "yes"
