"""The first process of a sandbox: starts one Python program under limits, and ends everything when that is over.

This file is run as a script, and imports as little as it can, since every program waits for it. Under bubblewrap it
is process 1, so the program cannot signal it, and its exit takes all the sandbox's processes with it.

`line` is a socket to etude. It carries the report out, and its closing, however etude ended, stops the program.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import marshal
import os
import resource
import select
import site
import sys


def supervise(program: int, line: int, seconds: float, scratch: str | None) -> None:
    finishing = _thread.allocate_lock()

    def finish(report: str) -> None:
        finishing.acquire()
        try:
            os.write(line, report.encode())
        finally:
            if scratch:
                clean_up(program, scratch)
            os._exit(0)

    def watch() -> None:
        closing = select.poll()  # `select` itself refuses descriptors above 1023.
        closing.register(line, select.POLLIN)
        closing.poll(1000 * seconds)
        finish("timeout")

    _thread.start_new_thread(watch, ())
    while True:
        ended, status = os.wait()
        if ended == program:
            finish(str(os.waitstatus_to_exitcode(status)))


def clean_up(program: int, scratch: str) -> None:
    """Does for an unconfined program what the end of its namespaces does for a confined one."""
    import contextlib
    import shutil

    for kill in (os.kill, os.killpg):
        with contextlib.suppress(OSError):
            kill(program, _signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)


def restrict(user: int | None, limits: dict[int, int]) -> None:
    os.setsid()
    if sys.platform == "linux":
        with open("/proc/self/oom_score_adj", "wb") as score:  # noqa: PTH123
            score.write(b"1000")  # If the machine runs out of memory, the kernel kills this and not the trainer.
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for kind, limit in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        lowest = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(kind, (lowest, lowest))


def main() -> None:
    line, job_file = map(int, sys.argv[1:])
    with os.fdopen(job_file, "rb") as file:
        job = marshal.load(file)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # Process 1 receives only the signals that it has a handler for.
    if program := os.fork():
        supervise(program, line, job["seconds"], job["scratch"])

    restrict(job["user"], job["limits"])
    os.write(line, b"started ")
    os.close(line)
    site.setquit()
    sys.path += job["packages"]
    sys.argv = ["main.py"]
    module = sys.modules["__main__"] = type(sys)("__main__")
    exec(compile(job["source"], "main.py", "exec"), vars(module))


if __name__ == "__main__":
    main()
