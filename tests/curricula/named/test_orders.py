import random

import pytest

from etude.core.errors import EtudeError
from etude.curricula.named.orders import StagedOrder, group_cap
from tests.curricula.pools import VECTORS, by_name, start

CASES, RATES = by_name("fixed_order"), VECTORS["fixed_order_pass_rates"]


def rows_of(case):
    return [{"instance_id": name, "repo": repo, "changed_lines": lines} for name, repo, lines in case["items"]]


@pytest.mark.parametrize("name", CASES)
def test_the_order_is_the_benchmarks(name):
    rows, expected, staged = rows_of(CASES[name]), CASES[name]["expected"], StagedOrder(pass_rates=RATES)
    items = staged.items(rows, random.Random(staged.seed))
    assert [rows[place]["instance_id"] for place in staged.order(rows)] == expected["order"]
    assert (staged.phases(len(rows)), group_cap(items)) == (expected["phases"], expected["max_per_group"])
    for key in {"difficulty", "tie_breaker"} & expected.keys():
        assert [getattr(item, key) for item in items] == pytest.approx(expected[key], abs=1e-12)


def test_a_recipe_names_its_columns_and_repeats_the_order():
    case = CASES["two_batches_and_tail"]
    rows = [{"id": name, "meta": {"repo": repo}, "size": str(lines)} for name, repo, lines in case["items"]]
    staged = {"pass_rates": RATES, "id_column": "id", "group_column": "meta.repo", "lines_column": "size"}
    draws = start({"name": "fixed", "staged": staged}, rows).draw(2 * len(rows), 0)
    assert [rows[draw.index]["id"] for draw in draws] == 2 * case["expected"]["order"]


@pytest.mark.parametrize(
    ("count", "change", "message"),
    [
        (31, {}, "need 32 rows or more"),
        (32, {"repo": "new/one"}, "no rate for the group 'new/one'"),
        (32, {"changed_lines": "many"}, "must be a count"),
        (32, {"instance_id": None}, "has no 'instance_id'"),
    ],
)
def test_rows_that_cannot_be_ordered_are_refused(count, change, message):
    rows = [row | change for row in rows_of(CASES["two_batches_and_tail"])[:count]]
    with pytest.raises(EtudeError, match=message):
        StagedOrder(pass_rates=RATES).order(rows)
