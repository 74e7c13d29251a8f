"""Runs a sweep's cells in other processes, one per device, so that a crash costs one cell."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from etude.runs.sweep import Outcome
from etude.sweep.grid import Job

Slot = Mapping[str, str]
"""The environment variables that give a worker its share of the machine."""

_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def slots(count: int | None) -> list[Slot]:
    """By default one per visible GPU, or one in all. More than there are GPUs take them in turn."""
    import torch  # not at the top, since a worker must get its variables before it imports torch

    variable = next((name for name in _VISIBLE if name in os.environ), _VISIBLE[-1])
    listed = os.environ[variable].split(",") if variable in os.environ else map(str, range(torch.cuda.device_count()))
    gpus = [gpu for gpu in map(str.strip, listed) if gpu not in ("", "-1")]
    count = count or len(gpus) or 1
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    return [threads | ({variable: gpus[index % len(gpus)]} if gpus else {}) for index in range(count)]


def run_all(
    jobs: Sequence[Job], work: Callable[[Job], Outcome], free: Sequence[Slot]
) -> Generator[tuple[Job, Outcome], None, None]:
    """Each job with its outcome, as it ends. Closing this stops the workers, and waits for them to save."""
    waiting, workers = deque(jobs), [_Worker(slot, work) for slot in free]
    busy: dict[Connection, tuple[_Worker, Job]] = {}
    idle = deque(workers)
    try:
        while waiting or busy:
            while waiting and idle:
                worker, job = idle.popleft(), waiting.popleft()
                busy[worker.give(job)] = worker, job
            connection = wait(list(busy))[0]
            assert isinstance(connection, Connection)
            worker, job = busy.pop(connection)
            yield job, worker.take()
            idle.append(worker)
    finally:
        for worker, _ in busy.values():
            worker.interrupt()
        for worker in workers:
            worker.close()


class _Worker:
    """On a CPU its process goes on to the next cell, to import torch once. On a GPU it ends, to free the memory."""

    def __init__(self, slot: Slot, work: Callable[[Job], Outcome]) -> None:
        self._slot, self._work = slot, work
        self._process: multiprocessing.process.BaseProcess | None = None

    def give(self, job: Job) -> Connection:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._slot, self._work))
            self._process.start()
            theirs.close()
        with suppress(OSError):  # it has died, as `take` will find
            self._connection.send(job)
        return self._connection

    def take(self) -> Outcome:
        try:
            outcome: Outcome = self._connection.recv()
        except (EOFError, OSError):
            status = self.close()
            cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = " The system does that when memory runs out." * (status == -signal.SIGKILL)
            return Outcome("failed", error=f"Its process {cause}.{hint}")
        if not self._slot.keys().isdisjoint(_VISIBLE):
            self.close()
        return outcome

    def interrupt(self) -> None:
        if self._process:
            self._process.terminate()

    def close(self) -> int:
        if self._process is None:
            return 0
        self._connection.close()
        self._process.join()
        status, self._process = self._process.exitcode or 0, None
        return status


def _serve(connection: Connection, slot: Slot, work: Callable[[Job], Outcome]) -> None:
    os.environ.update(slot)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            connection.send(work(connection.recv()))
