import asyncio
import zlib

import pytest

import etude
from etude import EtudeError
from etude.core.environment import Environment, Limits, Observation
from etude.core.records import Problem, Verdict
from etude.runs.run import RunFolder
from etude.tasks.task import Task
from etude.training.recipe import LAG_CORRECTION, Recipe
from tests.distributed import jobs
from tests.outcomes import outcome
from tests.servers import served

RUNNING = set()


class Uneven(Environment):
    limits = Limits(turns=3, stop_loops=False, lockstep=False)

    def __init__(self, problem):
        self.problem = problem

    async def __aenter__(self):
        assert self.problem.id != "test" or not RUNNING, "evaluation began beside training episodes"
        if self.problem.id != "test":
            RUNNING.add(self)
        return self

    async def __aexit__(self, *exception):
        RUNNING.discard(self)

    async def respond(self, text):
        await asyncio.sleep(0.3 if int(self.problem.row["number"]) % 4 == 3 else 0)
        return Observation("go on")

    async def grade(self, text, tokens):
        return Verdict(False, zlib.crc32(bytes(tokens)) / 2**32)


class SomeSlow(Task):
    name: str = "some_slow"

    def problems(self, split):
        if split == "test":
            return [Problem("test", "slow", "test", {"number": 0})]
        return [Problem(str(number), "slow", f"say {number}", {"number": number}) for number in range(40)]

    def verify(self, problem, completion, tokens=()):
        raise NotImplementedError

    def environment(self, problem):
        return Uneven(problem)


def train(out, model, **settings):
    defaults = {"steps": 5, "prompts_per_step": 2, "group_size": 2, "sampling.max_tokens": 3, "optimizer.lr": 0.01}
    model = {"name": model(), "device": "cpu", "dtype": "float32"}
    return etude.train(out=out, model=model, task=SomeSlow(), curriculum="fixed", quiet=True, **defaults | settings)


def trained_problems(run):
    steps = (RunFolder(run.path).rollouts(step["step"]) for step in run.metrics)
    return [int(attempt["problem"]) for attempts in steps for attempt in attempts if attempt["sample"] == 0]


@pytest.mark.parametrize("in_flight", [False, True])
def test_lag_is_capped_corrected_for_and_favours_no_quick_episode(tmp_path, model, in_flight):
    run = train(tmp_path / "run", model, max_lag=2, update_in_flight=in_flight, eval={"every": 4})
    assert max(step["oldest_lag"] for step in run.metrics) == 2
    assert trained_problems(run) == list(range(10))
    assert run.config["objective"]["correction"] == {"mode": "mask", "low": 0.8, "high": 1.25}
    assert run.metrics[0]["sampler_gap"] < 1e-4 < run.metrics[2]["sampler_gap"]
    assert [record["step"] for record in run.evals] == [0, 4, 5]


def test_episodes_of_several_turns_learn_the_same_against_a_server(tmp_path, model):
    settings = {"steps": 3, "max_lag": 1, "eval": False}
    alone = train(tmp_path / "alone", model, **settings)
    with served(model(), tmp_path / "run") as server:
        remote = train(tmp_path / "run", model, servers={"addresses": [server.address]}, **settings)
    for key in ("reward", "tokens", "lag", "grad_norm"):
        assert [step[key] for step in remote.metrics] == pytest.approx([step[key] for step in alone.metrics], rel=1e-2)


def test_groups_grow_and_the_posterior_draws_alike_against_a_server(recipe, model):
    settings = {"recipe": recipe, "steps": 3, "max_lag": 1, "eval": False, "quiet": True, "task": {"correct_at": 0.5}}
    settings["curriculum"] = {"name": "posterior", "grow": True}
    alone = etude.train(out=recipe.parent / "alone", **settings)
    with served(model(), recipe.parent / "run") as server:
        remote = etude.train(out=recipe.parent / "run", servers={"addresses": [server.address]}, **settings)
    assert any(2 < step["curriculum/group_size"] < 8 for step in alone.metrics)
    for key in ("curriculum/sampled_groups", "curriculum/group_size", "curriculum/expected_mixed", "reward"):
        assert [step[key] for step in remote.metrics] == pytest.approx([step[key] for step in alone.metrics])


@pytest.mark.parametrize(("lag", "drawn"), [(0, [0, 2, 6, 10]), (1, [0, 2, 4, 8])])
def test_a_reward_is_told_the_epoch_by_the_problems_drawn(model, tmp_path, lag, drawn):
    epochs = {}

    def right(completions, trainer_state, **columns):
        epochs[trainer_state.global_step] = trainer_state.epoch
        return [1.0] * len(completions)

    rows, shape = [{"prompt": f"say {number}"} for number in range(8)], {"prompts_per_step": 2, "group_size": 4}
    settings = {"steps": 4, "eval": False, "quiet": True, "sampling.max_tokens": 1, "curriculum.grow": True, **shape}
    etude.train(model=model(), rows=rows, reward=right, out=tmp_path, max_lag=lag, **settings)
    assert epochs == {step: count / 8 for step, count in enumerate(drawn)}


def test_episodes_span_versions_only_when_weights_are_updated_in_flight(tmp_path, model, monkeypatch):
    from etude.training import loop

    spans, lags_of = [], loop.lags_of

    def watched(groups, step):
        spans.extend(len(set(rollout.versions)) for group in groups for rollout in group.rollouts)
        return lags_of(groups, step)

    monkeypatch.setattr(loop, "lags_of", watched)
    train(tmp_path / "drained", model, max_lag=1, steps=3, eval=False)
    assert set(spans) == {1}
    train(tmp_path / "in-flight", model, max_lag=1, steps=5, eval=False, update_in_flight=True)
    assert max(spans) == 2


def test_a_stop_with_rollouts_pending_skips_and_repeats_nothing(tmp_path, model, monkeypatch):
    from etude.training.checkpointer import Checkpointer

    begin = Checkpointer.begin

    def die_after_saving(checkpointer, *arguments):
        begin(checkpointer, *arguments)
        checkpointer.wait()
        raise SystemExit

    settings = {"max_lag": 2, "update_in_flight": True, "checkpoint_every": 2, "eval": False}
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "begin", die_after_saving)
        with pytest.raises(SystemExit):
            train(tmp_path / "run", model, **settings)
    assert not RUNNING
    assert len(RunFolder(tmp_path / "run").checkpoints.state(2)["draws"]["pending"]) == 4
    assert trained_problems(train(tmp_path / "run", model, **settings)) == list(range(10))


def test_a_lag_of_zero_is_the_synchronous_run(tmp_path, model):
    plain, zero = (jobs.train(tmp_path / str(each), {"name": model()}, **each) for each in ({}, {"max_lag": 0}))
    assert outcome(plain.path) == outcome(zero.path)


def test_a_late_diffusion_batch_is_weighed_against_the_weights_that_sampled_it(tmp_path):
    settings = {"objective": {"name": "d1", "epochs": 1, "kl": False, "surrogate": {"low": 1e-4, "high": 1e-4}}}
    settings |= {"max_lag": 1, "sampling.steps": 4, "eval": False}
    first, second = jobs.train(tmp_path / "run", {"scratch": {"width": 32}}, **settings).metrics
    assert first["clip_fraction"] == 0 < second["clip_fraction"]


@pytest.mark.parametrize("name", ["just_grpo", "mdpo"])
def test_a_diffusion_objective_that_scores_as_sampled_is_corrected_like_any_other(tmp_path, name):
    settings = {"objective": name, "max_lag": 1, "sampling.steps": 4, "eval": False, "optimizer.lr": 0.1}
    run = jobs.train(tmp_path / "run", {"scratch": {"width": 32}}, **settings)
    first, second = run.metrics
    assert run.config["objective"]["correction"] == {"mode": "mask", "low": 0.8, "high": 1.25}
    assert first["is_oob_ratio"] == 0 < second["is_oob_ratio"]
    assert 5 * first["sampler_gap"] < second["sampler_gap"]


def test_lag_leaves_the_default_objective_to_the_kind_of_model():
    recipe = Recipe.resolve({"model": "any/model", "task": "checksum", "max_lag": 1})
    causal, diffusion = (recipe.suited_to(denoises).objective for denoises in (False, True))
    assert (causal.name, causal.correction) == ("grpo", LAG_CORRECTION)
    assert (diffusion.name, diffusion.correction) == ("d1", None)


def test_updating_in_flight_needs_lag(tmp_path, model):
    with pytest.raises(EtudeError, match="update_in_flight does nothing"):
        train(tmp_path / "run", model, update_in_flight=True)
