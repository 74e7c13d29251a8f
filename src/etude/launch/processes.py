"""Starts a job's processes on this machine, and joins each to the others, whoever started them."""

import functools
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from etude.core.distributed import SINGLE_PROCESS, ProcessGroup, Value
from etude.core.errors import EtudeError
from etude.launch.interruption import handling_stop_signals
from etude.models.hardware import choose_device
from etude.runs import atomic

STORE = "ETUDE_STORE"
"""The variable that names the file by which one machine's processes find each other, with no port to open."""
GATHER_TIMEOUT = timedelta(hours=24)
"""For the slowest process's rollouts. A dead process is noticed at once, by its connections closing."""


@dataclass(frozen=True)
class _TorchProcessGroup(ProcessGroup):
    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.backend)
        return values

    def collect(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size if self.is_leader else []
        dist.gather_object(value, values or None, 0, self.backend)
        return values

    def broadcast(self, value: Value) -> Value:
        shared = [value]
        dist.broadcast_object_list(shared, 0, self.backend)
        return value if self.is_leader else shared[0]

    def scatter(self, values: Sequence[Value]) -> Value:
        received: list[Any] = [None]
        dist.scatter_object_list(received, list(values) if self.is_leader else None, 0, self.backend)
        own: Value = received[0]
        return own

    def duplicate(self) -> ProcessGroup:
        return _TorchProcessGroup(self.rank, self.size, dist.new_group(backend="gloo", timeout=GATHER_TIMEOUT))


@functools.cache
def join_process_group(device_name: str) -> ProcessGroup:
    """The group that torchrun's variables describe, with this process on its own accelerator."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or "LOCAL_RANK" not in os.environ:
        return SINGLE_PROCESS
    device = _claim_device(device_name, int(os.environ["LOCAL_RANK"]))
    backends = (
        "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    )
    if not dist.is_initialized():
        store = Path(os.environ[STORE]).as_uri() if STORE in os.environ else "env://"
        dist.init_process_group(backends, store, timedelta(hours=2), size, rank)
    return _TorchProcessGroup(rank, size).duplicate()


def _claim_device(name: str, local_rank: int) -> torch.device:
    device = choose_device(name)
    if device.type == "mps" or device.index is not None:
        raise EtudeError(f"Several processes cannot share the device '{device}'. Set model.device to auto or cpu.")
    if device.type != "cpu":
        if local_rank >= (count := torch.accelerator.device_count()):
            raise EtudeError(f"This machine has {count} {device.type} device(s), and more processes than that.")
        torch.accelerator.set_device_index(local_rank)
    return device


def launch(job: Callable[[], None], count: int, start_method: str = "spawn") -> None:
    """Runs `job` in `count` new processes. If one fails the rest are stopped, and its error is raised here."""
    with tempfile.TemporaryDirectory(prefix="etude-") as name:
        folder = Path(name)
        context: Any = start_processes(_run_process, (job, count, folder), count, join=False, start_method=start_method)

        def forward_signal(number: int) -> None:
            for process in context.processes:
                process.terminate()

        try:
            with handling_stop_signals(forward_signal):
                while not context.join(grace_period=10):
                    pass
        except ProcessException as first:
            raise _cause(first.error_index, context.processes[first.error_index].exitcode, folder) from None


def _cause(rank: int, status: int, folder: Path) -> BaseException:
    """The error to show, given the first process to fail. The others fail only because it no longer answers."""
    reports = sorted(folder.glob("*.error"), key=lambda report: int(report.stem))
    if reports:
        error: BaseException = pickle.loads(reports[0].read_bytes())
        if status > 0 or not isinstance(error, RuntimeError):
            return error
    if status > 0:
        return EtudeError(f"Process {rank} ended with the status {status}. The same command resumes.")
    cause = signal.Signals(-status)
    hint = ", as happens when memory runs out" if cause == signal.SIGKILL else ""
    return EtudeError(f"Process {rank} was ended by {cause.name}{hint}. The same command resumes.")


def _run_process(rank: int, job: Callable[[], None], count: int, folder: Path) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count), STORE: str(folder / "store")}
    with suppress(OSError):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // count))
    try:
        job()
    except (Exception, KeyboardInterrupt) as error:
        is_expected = isinstance(error, EtudeError | OSError | KeyboardInterrupt)
        report = error if is_expected else RuntimeError(f"Process {rank} failed.\n{traceback.format_exc()}")
        with atomic.replacing(folder / f"{time.monotonic_ns()}.error") as draft:
            draft.write_bytes(pickle.dumps(report))
        raise SystemExit(1) from None
    if dist.is_initialized():  # One of gloo's threads would abort the process if it were still at work as Python exits.
        join_process_group.cache_clear()
        dist.destroy_process_group()
