"""Hands tests that need fixtures, marks or classes to pytest itself."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import pytest


def run_pytest(tests: ModuleType, names: set[str], send: Callable[[str], None]) -> None:
    """Runs the definitions `names` of a module that is already loaded."""
    failed: set[str] = set()
    numbers: dict[str, int] = {}

    class Loaded(pytest.Module):
        def _getobj(self) -> ModuleType:
            return tests

        def funcnamefilter(self, name: str) -> bool:
            return name in names  # Not a `test_*` function that the candidate brought.

        def classnamefilter(self, name: str) -> bool:
            return name in names

    class Reporter:
        def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> pytest.Module:
            return Loaded.from_parent(parent, path=module_path)

        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            items[:] = [item for item in items if not item.get_closest_marker("skip")]
            numbers.update({item.nodeid: number for number, item in enumerate(items)})
            if items:
                send(f"tests {len(items)}")

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if not report.passed:
                failed.add(report.nodeid)
            if report.when == "teardown" and report.nodeid not in failed:
                send(f"passed-test {numbers[report.nodeid]}")

    Path("test_solution.py").touch()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["--noconftest", "--assert=plain", "--tb=no", "-s", "-c", os.devnull, "-p", "no:cacheprovider"]
    pytest.main([*options, "--rootdir=.", "test_solution.py"], plugins=[Reporter()])
