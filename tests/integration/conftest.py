"""Tests against real outside programs, and slow ones. `make test-integration` runs them, and `make test` does not."""

import os
import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    """The path of a program, from a variable such as ETUDE_TEST_VLLM or else from PATH. Skips where it is absent."""

    def find(name):
        variable = f"ETUDE_TEST_{name.upper().replace('-', '_')}"
        if given := os.environ.get(variable):
            return shutil.which(given) or pytest.fail(f"{variable} is {given}, which is not a program")
        return shutil.which(name) or pytest.skip(f"needs {name} on PATH, or its path in {variable}")

    return find
