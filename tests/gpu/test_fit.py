"""A few layers of each kind of case in benchmarks/fit.py: the real step fits, and the estimate is near it."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.gpu import emulated

QUICK = {"qwen3-8b-qlora": 8, "qwen3-8b-full": 16}
"""GiB in which the plan must save memory, for so few layers."""


@pytest.mark.parametrize("name", QUICK)
def test_the_step_fits_as_planned(name, device, tmp_path, monkeypatch):
    if device.type != emulated.NAME:
        pytest.skip("runs on the emulated device, by test_emulated.py")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import fit

    result = fit.measure(replace(fit.CASES[name], layers=3, gib=QUICK[name]), tmp_path)
    assert result["measured"] <= result["limit"]
    assert abs(result["error"]) <= 0.15
