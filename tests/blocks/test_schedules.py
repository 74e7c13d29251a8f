import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from etude.blocks.named.r1 import Cluster
from etude.blocks.planner import Choice, Occasion, trials
from etude.blocks.schedule import Marking, Schedule
from etude.core.blocks import Denoising
from etude.core.errors import EtudeError
from etude.core.records import Draw, Group, Problem, Verdict
from tests import tiny

VECTORS = json.loads((Path(__file__).parents[1] / "fixtures/block-schedules.json").read_text())


@dataclass
class Tables:
    """A lexicon of listed words and embeddings."""

    words: list = field(default_factory=lambda: [*"0123456789 \\", ".\\", "block"])
    embeddings: np.ndarray = field(default_factory=lambda: np.eye(4))

    def token(self, text):
        return self.words.index(text) if text in self.words else None

    def tokens_ending(self, text):
        return frozenset(token for token, word in enumerate(self.words) if word.endswith(text))

    def decode(self, tokens):
        return "".join(self.words[token] for token in tokens)

    def embed(self, tokens):
        return np.array(self.embeddings, float)[list(tokens)].mean(0)


def build(name, model=None, seed=0, **settings):
    return Schedule.parse({"name": name, **settings}).build(model or Tables(), seed)


def occasion(domain="math", prompt=(1,), count=1, draw=None, length=256, row=None):
    return Occasion(Problem("id", domain, "?", row or {}), tuple(prompt), length, count, draw)


def sizes(planner, **given):
    return [choice.plan.size for choice in planner.plan(occasion(**given))]


def played(planner, rewards, **given):
    """A group as the loop hands it over. `rewards` has one for each completion, or gives one for a size."""
    asked = occasion(**given)
    choices = planner.plan(asked)
    rewards = [rewards(choice.plan.size) for choice in choices] if callable(rewards) else rewards
    rollouts = [tiny.rollout(reward, extras={Choice: own}) for reward, own in zip(rewards, choices, strict=True)]
    return pickle.loads(pickle.dumps(Group(Draw(asked.draw, 0), asked.problem, rollouts, [99.0] * len(rollouts))))


def test_b1s_rewards_are_upstreams():
    for case in VECTORS["b1_reward"]:
        assert Marking().reward(case["block_entropies"], "\\block") == pytest.approx(case["expected"], abs=1e-5)
    for case in VECTORS["b1_format_reward"]:
        assert Marking(format=1).reward([1.0], case["text"]) == pytest.approx(case["expected"], abs=1e-5)


def test_b1_rewards_no_block_after_the_stop_token():
    record = Denoising((5,) * 9, (0,) * 9, (2, 5, 9), 4, 9, entropies=(2.0, 1.0, 3.0))
    build("b1").shape(rollout := tiny.rollout(tokens=(5,) * 5, extras={Denoising: record}))
    assert rollout.shaping == {"blocks": Marking().reward([2.0, 1.0], "")}


def test_b1_finds_its_marker_teaches_it_and_hides_it_from_verifiers():
    planner = build("b1")
    [choice] = planner.plan(occasion(length=33))
    assert (choice.plan.size, choice.plan.closer, choice.plan.leads) == (16, 13, {11, 12})
    assert planner.teach("a \r\n\nb\nc") == "a\\block \r\n\nb\\block\nc"
    assert planner.teach("a\\block b\nc") == "a\\block b\nc"
    assert planner.answer((1, 12, 13, 10, 13))[0] == "1. block"


def test_a_marker_or_size_token_that_the_model_lacks_is_refused():
    with pytest.raises(EtudeError, match="could never end a block"):
        build("b1", Tables(list("block\\")))
    with pytest.raises(EtudeError, match="a token for each size"):
        build("block_grpo", sizes=list(range(1, 12)))


def test_an_instruction_follows_the_last_user_message_unless_it_is_turned_off():
    chat = [{"role": role, "content": "?"} for role in ("user", "assistant", "user", "assistant")]
    instructed = build("b1", instruction="Use {marker}.").instruct(chat)
    assert [message["content"] for message in instructed] == ["?", "?", "?\n\nUse \\block.", "?"]
    assert build("b1", instruction=False).instruct("?") == build("block_grpo", instruction="").instruct("?") == "?"


def test_block_grpo_names_its_sizes_and_forces_each_in_turn():
    assert build("block_grpo", sizes=[8, 2, 4]).instruct("?").endswith(": 2, 4, 8.")
    planner = build("block_grpo")
    assert planner.instruct("?").endswith(": 1 for 1, 2 for 4, 3 for 8, 4 for 16, 5 for 32, 6 for 64.")
    forced = [choice.plan.labels for draw in (0, 1) for choice in planner.plan(occasion(count=4, draw=draw))]
    assert forced == [(label,) for label in [(1, 1), (2, 4), (3, 8), (4, 16), (5, 32), (6, 64), (1, 1), (2, 4)]]
    [free] = planner.plan(occasion())
    assert (len(free.plan.labels), free.plan.size) == (6, 8)
    planner.shape(rollout := tiny.rollout())
    assert (rollout.sampled, rollout.trained, rollout.logprobs) == ([False, True], [True, True], [0, -1])


def test_block_r1_reads_and_snaps_sizes_as_upstream_does():
    for case in VECTORS["snap"]:
        planner, row = build("block_r1", size=case["fallback"]), {"br1_best_block_size": case["block"]}
        assert sizes(planner, row=row, length=case["gen_length"], draw=0) == [case["expected"]]
    case = VECTORS["row_block_size"]
    planner = build("block_r1", size=case["fallback"])
    assert [sizes(planner, row=row, length=case["gen_length"], draw=0)[0] for row in case["rows"]] == case["expected"]
    for value, size in [(8.0, 8), (" 8.0", 8), (True, 32), (float("nan"), 32), ("inf", 32), ([8], 32), (10**30, 256)]:
        assert sizes(planner, row={"br1_best_block_size": value}, draw=0) == [size]
    assert sizes(planner, row={"br1_best_block_size": 8}) == [32]


@pytest.mark.parametrize("case", VECTORS["r1_candidates"])
def test_r1s_candidates_are_upstreams(case):
    schedule = Schedule.parse({"name": "r1", "sizes": case["candidates"], "size": case["default"]})
    assert list(schedule.candidates(case["gen_length"])) == case["expected"]
    assert bool(schedule.warning([], case["gen_length"])) == (len(case["expected"]) == 1)


@pytest.mark.parametrize("case", VECTORS["r1_rounds"], ids=lambda case: case["name"])
def test_r1_learns_as_upstream_does(case):
    settings = {"sizes": case["candidates"], "rate": case["lr"], "efficiency": case["efficiency_weight"]}
    planner, count, draws = build("r1", domains=case["domains"], **settings), case["group_size"], iter(range(99))
    assert sizes(planner, domain="unknown") == [case["rounds"][0]["expected"]["best"]["unknown"]]
    for batch in case["rounds"]:
        groups = [
            played(planner, batch["rewards"][first : first + count], domain=domain, count=count, draw=next(draws))
            for first, domain in list(enumerate(batch["domains"]))[::count]
        ]
        tried, advantages = zip(*(outcome for trial in trials(groups) for outcome in trial.outcomes), strict=True)
        expected = batch["expected"]
        assert (list(tried), advantages) == (expected["block_sizes"], pytest.approx(batch["advantages"], abs=1e-5))
        planner.update(groups)
        assert planner.clusters.keys() <= expected["q"].keys()
        for domain, values in expected["q"].items():
            cluster = planner.clusters.get(domain, Cluster.empty(case["candidates"], 4))
            assert dict(zip(map(str, cluster.sizes), cluster.values, strict=True)) == pytest.approx(values, abs=1e-5)
            assert cluster.counts == list(expected["counts"][domain].values())
            assert cluster.best == expected["best"][domain]
            assert domain not in planner.clusters or sizes(planner, domain=domain) == [cluster.best]


def test_r1_routes_each_prompt_of_a_new_domain_by_itself():
    case = VECTORS["r1_routing"]
    planner = build("r1", Tables(embeddings=case["embedding_table"]))

    def unpadded(prompt):
        return [token for token in prompt if token != case["pad"]]

    assert sizes(planner, domain="new") == [case["expected_before_observing"]]
    for seen in case["observed"]:
        prompts = map(unpadded, seen["prompts"])
        planner.update([played(planner, [0], domain=seen["domain"], prompt=own, draw=0) for own in prompts])
    for domain, cluster in planner.clusters.items():
        assert np.divide(cluster.total, sum(cluster.counts)) == pytest.approx(case["expected_centroids"][domain])
        cluster.values = list(case["q"][domain].values())
    for query in case["queries"]:
        assert planner.model.embed(unpadded(query["prompt"])) == pytest.approx(query["expected_embedding"])
        assert sizes(planner, domain="new", prompt=unpadded(query["prompt"])) == [query["expected"]]
    assert sizes(planner, domain="math", prompt=[3]) == [16]


def test_r1_counts_a_completion_once_whichever_process_planned_it():
    ranks = [build("r1"), build("r1")]
    for step in range(3):
        gathered = [played(own, [0, 1, 0, 0], count=4, draw=2 * step + rank) for rank, own in enumerate(ranks)]
        for planner in ranks:
            planner.update(gathered)
    assert ranks[0].state_dict() == ranks[1].state_dict()
    assert ranks[0].clusters["math"].counts == [6] * 4


@pytest.mark.parametrize("name", ["r1", "block_memory"])
def test_nothing_is_learnt_from_broken_verdicts_or_worked_solutions(name):
    planner = build(name)
    before, group = planner.state_dict(), played(planner, [0, 1], count=2, draw=0)
    group.rollouts[0].verdict, group.rollouts[1].sampled = Verdict.broken("!"), [False, False]
    planner.update([group])
    assert planner.state_dict() == before


@pytest.mark.parametrize(("name", "size"), [("r1", 16), ("block_r1", 8)])
def test_with_b1_the_chosen_size_is_the_window(name, size):
    [choice] = build(name, b1=True).plan(occasion(draw=0, row={"br1_best_block_size": 8}))
    assert (choice.plan.size, choice.plan.closer) == (size, 13)


@pytest.mark.parametrize(("name", "settings"), [("block_memory", {}), ("r1", {"prototypes": True})])
def test_each_kind_of_prompt_gets_its_best_size_without_a_domains_name(name, settings):
    random, best = np.random.default_rng(0), [4, 64, 16]
    embeddings = 1 + np.eye(8)[np.arange(430) % 3] + 0.1 * random.standard_normal((430, 8))
    model, settings = Tables(embeddings=embeddings), {"sizes": [4, 16, 64], **settings}
    planner, prompts = build(name, model, **settings), random.permutation(400)
    for first in range(0, len(prompts), 4):
        batch = enumerate(prompts[first : first + 4], first)
        planner.update([played(planner, best[own % 3].__eq__, prompt=[own], count=6, draw=draw) for draw, own in batch])
    restored = build(name, model, seed=1, **settings)
    restored.load_state_dict(json.loads(json.dumps(planner.state_dict())))
    assert [sizes(restored, prompt=[unseen])[0] for unseen in range(400, 430)] == [
        best[own % 3] for own in range(400, 430)
    ]


def test_sizes_are_sorted_and_may_be_written_with_commas_alone():
    assert Schedule.parse({"name": "r1", "sizes": "8, 4,8"}).sizes == (4, 8)
    with pytest.raises(EtudeError, match="needs from 1 to 64 sizes"):
        build("r1", sizes=[])


def test_the_bank_has_a_size_for_before_it_has_learnt():
    planner = build("block_memory", size=5)
    assert (sizes(build("block_memory")), sizes(planner)) == ([1], [5])
    planner.update([played(planner, (16).__eq__, count=24, draw=0)])
    assert sizes(planner) == [16]


def test_prototypes_stay_within_their_limit():
    planner = build("r1", prototypes={"limit": 2})
    planner.update([played(planner, [0], prompt=[token], draw=0) for token in range(4) for _ in range(5)])
    assert [cluster.members for cluster in planner.clusters.values()] == [15, 5]


def test_the_banks_steps_are_adams_on_its_loss():
    model = Tables(embeddings=np.random.default_rng(0).standard_normal((9, 4)))
    planner = build("block_memory", model, slots=3)
    slots = torch.tensor(planner.slots, requires_grad=True)
    adam = torch.optim.Adam([slots], 0.05)
    for seen in (0, 3, 6):
        groups = [played(planner, np.sin, prompt=[draw], count=5, draw=draw) for draw in range(seen, seen + 3)]
        losses = []
        for trial in trials(groups):
            query = torch.tensor(trial.embedding - (model.embed(range(seen)) if seen else 0))
            weights = (torch.cosine_similarity(slots[:, :4], query[None]) / 0.1).softmax(0)
            chances = torch.distributions.Categorical(logits=weights @ slots[:, 4:])
            for size, advantage in trial.outcomes:
                losses.append(-advantage * chances.logits[trial.sizes.index(size)] - 0.01 * chances.entropy())
        adam.zero_grad()
        torch.stack(losses).mean().backward()
        adam.step()
        planner.update(groups)
        assert planner.slots == pytest.approx(slots.detach().numpy(), abs=1e-6)
