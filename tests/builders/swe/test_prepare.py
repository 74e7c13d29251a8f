import hashlib
import json

from typer.testing import CliRunner

from etude.builders.swe.prepare import PASS_RATES
from etude.cli import app
from etude.curricula.named.orders import StagedOrder
from etude.envs.swe.rows import compact
from tests.envs.swe.hub import hub_row, pillow_id, write_lines


def etude(*arguments):
    return CliRunner().invoke(app, ["swe", *map(str, arguments)])


def digest(data):
    return hashlib.sha256(data).hexdigest()


def test_rows_and_ids_become_ordered_files_with_checksums(tmp_path):
    source = [hub_row(number, "pillow" if number % 3 == 0 else "numpy") for number in range(40)]
    rows = write_lines(tmp_path / "rows.jsonl", source)
    held_out = write_lines(tmp_path / "ids.txt", [pillow_id(3), pillow_id(0)])
    command = ["prepare", "--rows", rows, "--test-ids", held_out, "--no-images", "--out", out := tmp_path / "out"]
    assert etude(*command).stdout.startswith(f"{out} holds 38 training and 2 validation tasks")

    kept = [compact(row) for number, row in enumerate(source) if number not in (0, 3)]
    order = StagedOrder(pass_rates=PASS_RATES, lines_column="num_non_test_lines").order(kept)
    assert order != sorted(order)
    assert list(map(json.loads, (out / "train.jsonl").read_text().splitlines())) == [kept[place] for place in order]
    sums = {name: digest((out / name).read_bytes()) for name in ("train.jsonl", "validation.jsonl")}
    assert json.loads((out / "checksums.json").read_text()) == sums

    assert etude(*command).exit_code == 0
    assert "could share tasks" in etude(*command[:3], *command[5:]).stderr
    assert digest((out / "train.jsonl").read_bytes()) == sums["train.jsonl"]
    (out / "train.jsonl").write_text("my own")
    assert "is not as `etude swe prepare` left it" in etude(*command).stderr
    assert (out / "train.jsonl").read_text() == "my own"


def test_the_pass_rates_are_the_benchmarks(shared):
    vectors = json.loads((shared / "vectors" / "curriculum.json").read_text())
    assert vectors["fixed_order_pass_rates"] == PASS_RATES
