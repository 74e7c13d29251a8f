from hypothesis import given
from hypothesis import strategies as st

from etude.core.sequences import batched, spread


@given(st.integers(0, 50), st.integers(1, 20))
def test_batches_hold_every_item_in_order_and_only_the_last_is_short(count, size):
    parts = list(batched(range(count), size))
    assert [item for part in parts for item in part] == list(range(count))
    assert [len(part) for part in parts] == [size] * (count // size) + [count % size] * (count % size > 0)


@given(st.integers(1, 5000), st.integers(2, 100))
def test_a_spread_is_bounded_and_leaves_no_long_stretch_out(count, most):
    sample = list(spread(range(count), most))
    assert min(count, most / 2) <= len(sample) <= most
    assert max(after - before for before, after in zip(sample, [*sample[1:], count], strict=True)) <= 1 + count / most
