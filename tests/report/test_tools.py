import itertools

import pytest

import etude
from etude.core.environment import Call, Reply
from etude.report.diagnosis import Diagnosis
from etude.rollout.conversation import EpisodeFormat

ROWS = [{"prompt": "one", "answer": "?"}, {"prompt": "two", "answer": "?"}]


def price(item: str) -> int:
    """Looks up a price."""
    return {}[item]


def test_a_failing_tool_is_counted_and_named_in_training_and_evaluation(model, tmp_path, capsys, monkeypatch):
    # A tiny random model writes no calls, so its replies are read as these.
    calls = itertools.cycle([{"item": "pear"}] * 3 + [{"size": 1}])
    monkeypatch.setattr(EpisodeFormat, "read", lambda self, text: Reply("", [Call("price", next(calls))]))
    task = {"name": "agent", "tools": price, "verifier": "exact", "train": ROWS, "test": ROWS, "limits": {"turns": 1}}
    settings = {"model": {"name": model(), "describe_tools": False}, "task": task, "sampling": {"max_tokens": 4}}
    run = etude.train(**settings, steps=2, prompts_per_step=1, group_size=4, eval=False, out=tmp_path / "run")
    counts = {key.removeprefix("tools/price/"): value for key, value in run.metrics[0].items() if "tools/" in key}
    assert counts == {"calls": 4, "failures": 4, "errors": 3, "commonest_error": "KeyError: 'pear'"}
    shown = " ".join(capsys.readouterr().err.split())
    assert "warning: The tool price raised in 3 of 4 calls." in shown
    assert "Calls of price failed" in shown
    assert "easier" not in shown
    assert '"title":"Tools fail"' in run.report().read_text()

    results = etude.evaluate(run.path, task={"tools": price, "train": ROWS, "test": ROWS}, samples=2, quiet=True)
    assert results.rows[0]["tools/price/errors"] == 3
    assert "raised in 3 of 4 calls" in str(results)


@pytest.mark.parametrize(("failures", "is_warned"), [(20, True), (9, False)])
def test_a_models_own_slips_get_a_warning_only_if_no_call_works(failures, is_warned):
    counts = {"tools/price/calls": 20, "tools/price/failures": failures, "tools/price/errors": 0}
    steps = [{"step": n, "pass_rate": 0.0, "no_signal": 1.0, **counts} for n in range(1, 6)]
    faults = Diagnosis.of(steps, 100).faults
    assert ("tools" in faults, "easier" in faults["no_signal"].advice) == (is_warned, not is_warned)
