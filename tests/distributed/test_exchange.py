"""Who plays which episodes, and who is sent what. The processes are threads, and their messages are pickled."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.distributed import ProcessGroup
from etude.core.records import Draw, Group, Problem
from etude.curricula.named.orders import Shuffle
from etude.learner.shares import Shares
from etude.objectives.objective import Objective
from etude.training.exchange import Exchange
from etude.training.recipe import Recipe
from tests import tiny

PROBLEMS = [Problem("problem", "test", "?", {})]
TOKENS, PROCESSES = 5000, 4


def by_group(completions, **columns):
    return [0.0] * len(completions)


def alone(completion, row):
    return 0.0


def recipe_of(group_size, verifier=alone):
    task = {"name": "custom", "train": [{"prompt": "?"}], "verifier": verifier}
    return Recipe.resolve({"model": "unused", "task": task, "group_size": group_size})


def episodes(recipe, prompts, processes):
    draws = [Draw(number, 0) for number in range(prompts)]
    shares = (
        Exchange(recipe, PROBLEMS, ProcessGroup(rank, processes)).own_episodes(draws) for rank in range(processes)
    )
    return [[(draw.id, sample) for draw, cut in own for sample in range(recipe.group_size)[cut]] for own in shares]


@given(st.integers(1, 16), st.integers(2, 16), st.integers(1, 64))
def test_each_episode_is_played_once_and_the_processes_play_equally_many(prompts, group_size, processes):
    shares = episodes(recipe_of(group_size), prompts, processes)
    assert [each for own in shares for each in own] == [(a, b) for a in range(prompts) for b in range(group_size)]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_group_stays_in_one_process_if_its_reward_function_takes_it_whole():
    recipe = recipe_of(4, by_group)
    mix = Recipe.resolve({"model": "unused", "task": {"name": "mix", "tasks": {"a": recipe.task}}, "group_size": 4})
    assert list(map(len, episodes(recipe, 2, 4))) == list(map(len, episodes(mix, 2, 4))) == [4, 0, 4, 0]


class UsersOwn(Shuffle):
    pass


class ReadsItsGroup(Objective):
    def terms(self, group, decoding, random):
        assert [len(rollout.text) for rollout in group.rollouts] == [100] * PROCESSES
        return super().terms(group, decoding, random)


@pytest.mark.parametrize(
    ("own", "rollouts_sent"),
    [({}, 1), ({"curriculum": UsersOwn()}, PROCESSES), ({"objective": ReadsItsGroup()}, PROCESSES)],
)
def test_a_process_is_sent_only_the_tokens_that_it_trains_on_unless_the_users_code_may_read_all(own, rollouts_sent):
    recipe = recipe_of(PROCESSES).model_copy(update=own)
    posted, received, barrier = {}, [0] * PROCESSES, threading.Barrier(PROCESSES, timeout=60)

    class Threads(ProcessGroup):
        def _take(self, value, choose):
            posted[self.rank] = value
            barrier.wait()
            message = pickle.dumps(choose([posted[rank] for rank in range(self.size)]))
            received[self.rank] += len(message)
            barrier.wait()
            return pickle.loads(message)

        def gather(self, value):
            return self._take(value, list)

        def collect(self, value):
            return self._take(value, lambda values: values if self.is_leader else [])

        def broadcast(self, value):
            return self._take(value, lambda values: values[0])

        def scatter(self, values):
            return self._take(values, lambda values: values[0][self.rank])

    rollouts = [replace(tiny.rollout(rank, (rank,) * TOKENS), text="a" * 100) for rank in range(PROCESSES)]

    def process(rank):
        exchange = Exchange(recipe, PROBLEMS, Threads(rank, PROCESSES))
        [group] = exchange.credit([], [Group(Draw(0, 0), PROBLEMS[0], [rollouts[rank]])])
        [update] = exchange.own_updates(1, [group], Shares(PROCESSES, 1, True))
        return group, {view.tokens for term in update for view in term.views}

    with ThreadPoolExecutor(PROCESSES) as threads:
        groups, trained = zip(*threads.map(process, range(PROCESSES)), strict=True)
    assert groups[0].rollouts == rollouts
    assert all([own.reward for own in each.rollouts] == [0, 1, 2, 3] and each.has_signal for each in groups)
    assert sorted(map(list, trained)) == [[rollout.tokens] for rollout in rollouts]
    assert [round(size / TOKENS) for size in received[1:]] == pytest.approx([18 * rollouts_sent] * 3, abs=2)
