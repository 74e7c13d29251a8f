"""Whom the launcher blames. tests/distributed has real processes, but on gloo none is left stuck as under NCCL."""

import pickle
import signal
from types import SimpleNamespace

import pytest
from torch.multiprocessing import ProcessExitedException

from etude import EtudeError
from etude.launch import processes


@pytest.mark.parametrize(
    ("first", "error", "message"), [(0, RuntimeError, "its traceback"), (1, EtudeError, "SIGKILL")]
)
def test_a_killed_process_is_the_cause_only_if_it_ended_first(monkeypatch, first, error, message):
    statuses = [1, -signal.SIGKILL]

    def join(grace_period):
        raise ProcessExitedException("", first, 0, statuses[first])

    def start(work, arguments, count, **_):
        (arguments[-1] / "1.error").write_bytes(pickle.dumps(RuntimeError("its traceback")))
        return SimpleNamespace(join=join, processes=[SimpleNamespace(exitcode=status) for status in statuses])

    monkeypatch.setattr(processes, "start_processes", start)
    with pytest.raises(error, match=message):
        processes.launch(print, 2)
