"""Runs inside the tests' process, as its `sitecustomize`, and writes a signed summary of the outcomes to a file.

It deletes itself, and the key with it, before any of the project's code is imported. It must run on Python 3.7.
"""

from __future__ import annotations

import atexit
import hmac
import os
import shutil
import sys
import types
from collections.abc import Callable
from typing import Any

PLUGIN = "etude_reporter"
UNLISTED = "UNLISTED"
"""The status of what fails the run, and yet has no line in the summary of R2E-Gym's runner."""
UNITTEST_STATUSES = {
    "addSuccess": "PASSED",
    "addFailure": "FAILED",
    "addError": "ERROR",
    "addSkip": "SKIPPED",
    "addSubTest": UNLISTED,
    "addUnexpectedSuccess": UNLISTED,
}


def install(key: bytes, path: str, is_pytest: bool) -> None:
    folder = os.path.dirname(__file__)  # noqa: PTH120
    shutil.rmtree(folder)
    sys.path.remove(folder)
    others = [entry for entry in os.environ.pop("PYTHONPATH").split(":") if entry != folder]
    if others:
        os.environ["PYTHONPATH"] = ":".join(others)
    lines: list[str] = []
    owner = os.getpid()

    @atexit.register
    def write() -> None:
        if os.getpid() == owner:
            if is_pytest:  # Its own order, in which a failure overwrites a pass of the same name.
                lines.sort(key=lambda line: "PSEF".index(line[0]))
            summary = "\n".join(["short test summary info", *lines]).encode(errors="replace")
            with open(path, "wb") as file:  # noqa: PTH123
                file.write(hmac.new(key, summary, "sha256").hexdigest().encode() + b"\n" + summary)

    (watch_pytest if is_pytest else watch_unittest)(lines.append)


def watch_pytest(record: Callable[[str], None]) -> None:
    def pytest_addoption() -> None:
        del os.environ["PYTEST_PLUGINS"]  # Tests may start a pytest of their own.

    def pytest_runtest_logreport(report: Any) -> None:
        is_call = getattr(report, "when", "") == "call"
        if report.failed:
            message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "").partition("\n")[0]
            record(f"{'FAILED' if is_call else 'ERROR'} {report.nodeid} - {message[:300]}")
        elif report.passed and is_call and not hasattr(report, "wasxfail"):
            record(f"PASSED {report.nodeid}")
        elif hasattr(report, "wasxfail"):  # Unlike true skips, these have their names in pytest's summary.
            record(f"SKIPPED {report.nodeid} - {' '.join(report.wasxfail.split())[:300]}")

    plugin = sys.modules[PLUGIN] = types.ModuleType(PLUGIN, "PYTEST_DONT_REWRITE")
    vars(plugin).update(
        pytest_addoption=pytest_addoption,
        pytest_runtest_logreport=pytest_runtest_logreport,
        pytest_collectreport=pytest_runtest_logreport,
    )
    os.environ["PYTEST_PLUGINS"] = PLUGIN


def watch_unittest(record: Callable[[str], None]) -> None:
    """Follows the first result object. Later ones belong to tests that run tests."""
    from unittest import TestResult

    initialise = TestResult.__init__

    def watch(result: TestResult, method: str, status: str) -> None:
        add = getattr(result, method)

        def watched(test: Any, *details: Any) -> None:
            names = (type(test).__module__, type(test).__name__, getattr(test, "_testMethodName", ""))
            if method != "addSubTest" or details[1] is not None:
                record(f"{status} {'::'.join(filter(None, names))}")
            add(test, *details)

        setattr(result, method, watched)

    def initialise_first(result: TestResult, *arguments: Any, **keywords: Any) -> None:
        TestResult.__init__ = initialise  # type: ignore[method-assign]
        initialise(result, *arguments, **keywords)
        for method, status in UNITTEST_STATUSES.items():
            watch(result, method, status)

    TestResult.__init__ = initialise_first  # type: ignore[method-assign,assignment]
