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
