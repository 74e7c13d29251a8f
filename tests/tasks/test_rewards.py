import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from etude.core.errors import EtudeError
from etude.core.records import Verdict
from etude.tasks.named.custom import Custom

CHAT = [{"role": "user", "content": "2 + 2?"}]


def judge(verifier, prompt="2 + 2?", **settings):
    task = Custom(train=[{"prompt": prompt, "gold": "4"}], verifier=verifier, **settings)
    task.check()
    return task.judge(task.problems("train")[0], "4", (7, 8))


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (True, Verdict(True, 1.0)),
        (np.False_, Verdict(False, 0.0)),
        (2, Verdict(True, 2.0)),
        (np.float32(0.5), Verdict(False, 0.5)),
        (Verdict(True, 0.25, {"steps": 3}), Verdict(True, 0.25, {"steps": 3.0})),
    ],
)
def test_what_a_function_may_return(result, verdict):
    assert judge(lambda completion, row: result) == verdict


def test_correct_at_applies_to_numbers_only():
    assert judge(lambda completion, row: 0.5, correct_at=0.5).correct
    assert judge(lambda completion, row: True, correct_at=2).correct


@pytest.mark.parametrize("result", [None, float("nan"), float("inf"), "1", [1], Verdict(True, float("nan"))])
def test_no_number_is_a_broken_verdict(result):
    assert "It must return" in judge(lambda completion, row: result).error
    assert "It must return" in judge(lambda completions, **columns: [result]).error


def test_an_exception_is_a_broken_verdict_with_its_line():
    assert "KeyError: 'absent' (" + __file__ in judge(lambda completion, row: row["absent"]).error


@pytest.mark.parametrize(("prompt", "completion"), [("2 + 2?", "4"), (CHAT, [{"role": "assistant", "content": "4"}])])
def test_a_function_for_trl_gets_what_trl_gives(prompt, completion):
    seen = []

    def reward(prompts, completions, completion_ids, gold, log_metric, **others):
        seen.extend([prompts, completions, completion_ids, gold])
        log_metric("length", 1)
        return [1.0]

    assert judge(reward, prompt, system="Ignored here.") == Verdict(True, 1.0, {"length": 1.0})
    assert seen == [[prompt], [completion], [[7, 8]], ["4"]]


def test_an_async_function_with_only_the_columns_it_needs_keeps_one_loop():
    loops = set()

    async def reward(completions, gold):
        loops.add(asyncio.get_running_loop())
        return np.array([completions == gold])

    assert judge(reward) == judge(reward) == Verdict.of(True)
    assert len(loops) == 1


def test_a_function_for_trl_must_return_one_reward():
    assert "list of one" in judge(lambda completions, **columns: [1, 1]).error


def test_a_function_of_another_shape_is_refused_before_training():
    with pytest.raises(EtudeError, match=r"must take \(completion, row\)"):
        judge(lambda completion: True)


def test_a_python_object_that_loops_is_stopped():
    stopped = threading.Event()

    def reward(completion, row):
        try:
            while True:
                pass
        finally:
            stopped.set()

    assert "took more than 0.05 s" in judge(reward, timeout=0.05).error
    assert stopped.wait(60)


NAMED = """
import os, signal, time

def reward(completion, row):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Possible only in a main thread, and math-verify does it.
    print("judging", completion)
    acts = {"tower": lambda: 9**9**9**9, "sleep": lambda: time.sleep(999), "crash": lambda: os._exit(3)}
    return acts.get(completion, lambda: completion == row["gold"])()
"""


@pytest.mark.parametrize(
    ("completion", "error"), [("tower", "took more"), ("sleep", "took more"), ("crash", "status 3")]
)
def test_a_named_function_is_killed_and_the_next_answer_is_judged(tmp_path, capsys, completion, error):
    (tmp_path / "mine.py").write_text(NAMED)
    task = Custom(train=[{"prompt": "?", "gold": "4"}], verifier=f"{tmp_path}/mine.py:reward", timeout=1)
    with ThreadPoolExecutor(1) as pool:
        broken, right = pool.map(task.judge, [task.problems("train")[0]] * 2, [completion, "4"])
    assert error in broken.error
    assert right == Verdict.of(True)
    assert capsys.readouterr().err == "judging 4\n"
