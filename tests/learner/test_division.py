from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from etude.learner.shares import Shares
from etude.objectives.named.autoregressive import Grpo
from etude.objectives.terms import Loss, Term
from tests import tiny


@given(st.lists(st.lists(st.integers(0, 50), min_size=1, max_size=6), max_size=8), st.integers(1, 5))
def test_every_term_goes_to_one_process_and_none_has_over_twice_its_share(groups, processes):
    terms = [
        Term([tiny.view((prompt,), (row,) * length)] if length else [], lambda scores: Loss())
        for prompt, lengths in enumerate(groups)
        for row, length in enumerate(lengths)
    ]
    shares = Shares(processes, 1, shares_prompts=False).of_terms(terms)
    assert sorted(id(term) for share in shares for term in share) == sorted(map(id, terms))
    loads = [sum(1 + len(view.tokens) for term in share for view in term.views) for share in shares]
    assert max(loads) <= sum(loads) / processes + max(51, sum(loads) / processes)


def test_equal_groups_stay_whole():
    terms = [Term([tiny.view((prompt,), (row,) * 5)], None) for prompt in range(4) for row in range(3)]
    assert [len({term.views[0].prompt for term in share}) for share in Shares(2, 1, True).of_terms(terms)] == [2, 2]


def test_rollouts_are_balanced_by_the_tokens_that_need_a_pass_and_a_tensor_group_shares_them():
    rollouts = [tiny.rollout(tokens=(5,) * length) for length in (90, 40, 30, 10)]
    group = replace(tiny.group(rollouts), advantages=[0.0, 1.0, -1.0, 1.0])
    shares = Shares(4, 2, shares_prompts=True).of_rollouts([group], Grpo())
    lengths = [[len(rollout.tokens) for rollout in part.rollouts if len(rollout.tokens) < 90] for [part] in shares]
    assert lengths == [[40], [40], [30, 10], [30, 10]]
    assert sum(len(part.advantages) for [part] in shares[::2]) == 4
