import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from etude.sandbox.workers import LimitError, WorkerError, Workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def evaluate():
    workers = Workers("builtins:eval", size=2, seconds=0.3, memory=256 << 20)
    yield workers
    workers.close()


def worker_id(evaluate):
    return evaluate("__import__('os').getpid()")


def wait_for_end_of(group):
    def is_running():
        for stat in Path("/proc").glob("[0-9]*/stat"):
            try:
                state, _, member_of = stat.read_text().rpartition(")")[2].split()[:3]
            except OSError:
                continue
            if int(member_of) == group and state != "Z":
                return True
        return False

    deadline = time.monotonic() + 20
    while is_running():
        assert time.monotonic() < deadline, "a process was left running"
        time.sleep(0.02)


def test_threads_share_a_bounded_pool(evaluate):
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(evaluate, (f"{n}, __import__('os').getpid()" for n in range(60))))
    assert [number for number, _ in results] == list(range(60))
    assert len({process for _, process in results}) <= 2


@pytest.mark.parametrize(
    "runaway",
    [
        "any(iter(int, 1))",
        "9**9**9",
        "bytearray(1 << 30)",
        "[print('x' * 999) for _ in iter(int, 1)]",
        "__import__('subprocess').Popen(['sleep', '600']), any(iter(int, 1))",
    ],
)
def test_a_runaway_call_ends_whole_and_the_next_works(evaluate, runaway):
    group = worker_id(evaluate)
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(LimitError):
            thread.submit(evaluate, runaway).result()
        assert thread.submit(evaluate, "6 * 7").result() == 42
    wait_for_end_of(group)


@pytest.mark.parametrize(("call", "cause"), [("1 / 0", "ZeroDivisionError"), ("__import__('os')._exit(3)", "status 3")])
def test_breakage_is_not_a_limit(evaluate, call, cause):
    with pytest.raises(WorkerError, match=cause):
        evaluate(call)
    assert evaluate("1") == 1


def test_a_stall_is_breakage():
    with pytest.raises(WorkerError, match="no reply"):
        Workers("time:sleep", size=1, seconds=0.02, memory=256 << 20)(600)


def test_a_worker_that_cannot_start_says_why():
    with pytest.raises(WorkerError, match="No module named 'no_such_module'"):
        Workers("no_such_module:f", size=1, seconds=1, memory=256 << 20)()


def test_a_worker_that_died_while_idle_is_replaced(evaluate):
    group = worker_id(evaluate)
    os.killpg(group, signal.SIGKILL)
    wait_for_end_of(group)
    assert evaluate("1") == 1


@pytest.fixture
def owner(tmp_path):
    """Starts a script, with no `__main__` guard, that calls a worker. Returns once the call is under way."""
    processes = []

    def start(call, handler="signal.default_int_handler"):
        script, started = tmp_path / "owner.py", tmp_path / "started"
        os.mkfifo(started)
        announce = f"__import__('pathlib').Path({str(started)!r}).write_text(str(__import__('os').getpid()))"
        script.write_text(
            "import signal\nfrom etude.sandbox.workers import Workers\n"
            f"signal.signal(signal.SIGINT, {handler})\n"
            f"print(Workers('builtins:eval', size=1, seconds=600, memory=1 << 30)({f'{announce} and ({call})'!r}))"
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen([sys.executable, script], text=True, start_new_session=True, **pipes))
        return processes[-1], int(started.read_text())

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_worker_ends_with_its_owner(owner, sent):
    process, group = owner("9**9**9")
    process.send_signal(sent)
    wait_for_end_of(group)


def test_ctrl_c_leaves_a_call_alone_and_exit_leaves_nothing(owner):
    process, group = owner("__import__('time').sleep(0.3) or 42", handler="lambda *_: None")
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.read() == "42\n"
    wait_for_end_of(group)
