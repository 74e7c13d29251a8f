import json
from dataclasses import replace

import pytest

from etude.core.errors import EtudeError
from etude.curricula.maps import Difficulty, Mapped
from tests.curricula.pools import problems_of


def entry(mean, **columns):
    return {**columns, "difficulty": {"posterior_mean": mean}}


def means(tmp_path, map_rows, rows, **options):
    (tmp_path / "map.jsonl").write_text("".join(json.dumps(row) + "\n" for row in map_rows))
    settings = Mapped.parse({"map": tmp_path / "map.jsonl", **options})
    return [own.mean for own in settings.difficulties(problems_of(rows))]


def test_rows_are_matched_by_id_and_a_map_may_cover_more(tmp_path):
    own = [entry(0.2, problem="p1"), entry(0.9, problem="other"), entry(0.1, problem="p0")]
    assert means(tmp_path, own, [{}, {}]) == [0.1, 0.2]
    theirs = [entry(mean, problem="2 + 2?", extra_info={"index": index}) for index, mean in enumerate([0.1, 0.2])]
    assert means(tmp_path, theirs, [{"extra_info.index": "1"}, {"extra_info": {"index": 0.0}}]) == [0.2, 0.1]


def test_a_map_of_other_data_is_an_error_with_the_counts(tmp_path):
    rows = [entry(0.5, problem=name) for name in ("p0", "x", "y")]
    with pytest.raises(EtudeError, match=r"it has 1 of the 4 problems, and 2 of its 3 rows match none.*'p1'"):
        means(tmp_path, rows, [{}] * 4)
    assert means(tmp_path, rows, [{}] * 2, strict_metadata=False) == [0.5, None]
    with pytest.raises(EtudeError, match="it has 0 of the 2 problems"):
        means(tmp_path, rows[1:], [{}] * 2, strict_metadata=False)


def test_one_data_sets_map_does_not_cover_another_with_the_same_row_numbers(tmp_path):
    (tmp_path / "map.jsonl").write_text(json.dumps(entry(0.5, index=0)))
    settings = Mapped.parse({"map": tmp_path / "map.jsonl", "id_column": "index"})
    first, again = problems_of([{"index": 0}] * 2)
    assert [own.mean for own in settings.difficulties([first, again])] == [0.5, 0.5]
    with pytest.raises(EtudeError, match=r"1 of the 2 problems have the id of another domain's.*'0' in test and code"):
        settings.difficulties([first, replace(again, domain="code", prompt="Sort a list.")])


@pytest.mark.parametrize(
    ("rows", "message"), [([entry(0.5)], "line 1: the row has no"), ([entry(0.5, problem="p0")] * 2, "comes twice")]
)
def test_a_row_is_never_matched_by_position_or_by_chance(tmp_path, rows, message):
    with pytest.raises(EtudeError, match=message):
        means(tmp_path, rows, [{}])


def test_an_impossible_number_of_attempts_counts_as_missing():
    assert [Difficulty.of(entry(0.5, num_samples=count)).attempts for count in (8, 1e308, 10**400)] == [8, None, None]
