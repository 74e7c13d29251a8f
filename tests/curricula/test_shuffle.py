import json

from hypothesis import given
from hypothesis import strategies as st

from etude.curricula.coordinator import Coordinator
from etude.curricula.curriculum import Curriculum
from tests import tiny


def coordinator(size, seed=0):
    return Coordinator(Curriculum.parse("shuffle").build([None] * size, seed))


def order(size, seed, count):
    return [draw.index for draw in coordinator(size, seed).draw(count, step=0)]


def test_each_epoch_is_a_new_order_of_every_problem():
    drawn = order(20, seed=1, count=40)
    assert sorted(drawn[:20]) == sorted(drawn[20:]) == list(range(20))
    assert drawn[:20] != drawn[20:] != order(20, seed=2, count=20)


@given(st.integers(1, 12), st.integers(1, 8), st.integers(0, 6))
def test_draws_left_pending_at_a_stop_come_first_afterwards(size, count, steps):
    before, after, seen = coordinator(size), coordinator(size), []
    for step in range(steps):
        seen += (draws := before.draw(count, step))
        before.observe(step, [tiny.group([], draw.id) for draw in draws])
    before.draw(count, steps)
    after.load_state_dict(json.loads(json.dumps(before.state_dict())))
    seen += after.draw(2 * count, steps)
    assert seen == coordinator(size).draw((steps + 2) * count, step=0)
