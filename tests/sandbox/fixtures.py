import time
from contextlib import suppress
from pathlib import Path

import pytest

from etude.sandbox.backends import Bubblewrap
from etude.sandbox.bubblewrap import SandboxError
from etude.sandbox.programs import Sandbox


@pytest.fixture(scope="session")
def sandbox():
    try:
        Sandbox().check()
    except SandboxError as error:
        pytest.skip(str(error).splitlines()[0])
    return Sandbox()


@pytest.fixture(scope="session")
def bubblewrap():
    try:
        Bubblewrap().check()
    except SandboxError as error:
        pytest.skip(str(error).splitlines()[0])
    return Bubblewrap()


def processes_named(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] if path.read_bytes().startswith(word.encode()) else []
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
