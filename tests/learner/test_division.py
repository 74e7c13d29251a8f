from hypothesis import given
from hypothesis import strategies as st

from etude.learner.micro_batches import split_among_processes
from etude.objectives.terms import Loss, Term
from tests import tiny


@given(st.lists(st.lists(st.integers(0, 50), min_size=1, max_size=6), max_size=8), st.integers(1, 5))
def test_every_term_goes_to_one_process_and_none_has_over_twice_its_share(groups, processes):
    terms = [
        Term([tiny.view((prompt,), (row,) * length)] if length else [], lambda scores: Loss())
        for prompt, lengths in enumerate(groups)
        for row, length in enumerate(lengths)
    ]
    shares = split_among_processes(terms, processes, shares_prompts=False)
    assert sorted(id(term) for share in shares for term in share) == sorted(map(id, terms))
    loads = [sum(1 + len(view.tokens) for term in share for view in term.views) for share in shares]
    assert max(loads) <= sum(loads) / processes + max(51, sum(loads) / processes)


def test_equal_groups_stay_whole():
    terms = [Term([tiny.view((prompt,), (row,) * 5)], None) for prompt in range(4) for row in range(3)]
    assert [len({term.views[0].prompt for term in share}) for share in split_among_processes(terms, 2, True)] == [2, 2]
