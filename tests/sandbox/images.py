"""A small image in R2E-Gym's layout, made from this machine's own files."""

import _socket
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from etude.sandbox import layout
from etude.sandbox.backends import Bubblewrap

NAME = "localhost/toy_final:abc"
BROKEN = "def add(a, b):\n    return a - b\n"
FIX = "diff --git a/calc.py b/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    return a + b\n"
ROW = {
    "instance_id": "toy-abc",
    "repo": "toy",
    "base_commit": "abc^",
    "docker_image": NAME,
    "problem_statement": "add subtracts.",
    "expected_output_json": json.dumps({"Calc.test_add": "PASSED", "Calc.test_never": "FAILED"}),
    "patch": FIX,
}
SECRET = "what the agent must not see"

_PROGRAMS = "bash sh cat cp env find git grep head ls mkdir mv rm sed setpriv sleep sort tail true yes"
_TESTS = f"""# {SECRET}
import socket, unittest, calc
socket.gethostbyname("localhost"), socket.gethostbyname(socket.gethostname())
class Calc(unittest.TestCase):
    def test_add(self): self.assertEqual(calc.add(2, 3), 5)
    def test_never(self): self.fail()
"""
# Like Tornado's tasks, it has a runner of its own.
_RUNNER = """import sys, unittest
sys.path.insert(0, ".")
sys.exit(not unittest.TextTestRunner().run(unittest.TestLoader().discover("r2e_tests")).wasSuccessful())
"""


def make_root(root):
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    sockets = getattr(_socket, "__file__", python)
    programs = [Path(shutil.which(name, path="/usr/bin:/bin")) for name in _PROGRAMS.split()]
    needed = re.findall(
        r"(/\S+) \(0x", subprocess.run(["ldd", python, sockets, *programs], capture_output=True, text=True).stdout
    )
    copies = {**{program: f"/usr/bin/{program.name}" for program in programs}, **{f: f for f in (python, *needed)}}
    for folder in ("usr/bin", "etc", "tmp", "root", "proc", "dev", "sys", "var/tmp", "testbed/.venv/bin"):
        (root / folder).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    for source, target in copies.items():
        (copy := root / os.path.normpath(target)[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    unused = (
        "test",
        "*-packages",
        "config-*",
        "idlelib",
        "lib2to3",
        "ensurepip",
        "tkinter",
        "*.opt-?.pyc",
        "_codecs_*",
    )
    shutil.copytree(library, root / str(library)[1:], ignore=shutil.ignore_patterns(*unused), dirs_exist_ok=True)
    (root / "testbed/.venv/bin/python").symlink_to(python)
    files = {
        "testbed/calc.py": BROKEN,
        "testbed/.git/objects/fix": SECRET,
        "testbed/run_tests.sh": f".venv/bin/python -W ignore r2e_tests/runner.py # {SECRET}\n",
        "root/parsed_commit.json": SECRET,
        "r2e_tests/test_1.py": _TESTS,
        "r2e_tests/runner.py": _RUNNER,
        "etc/passwd": "root:x:0:0::/root:/bin/bash\n",
        "etc/group": "root:x:0:\n",
        "etc/hosts": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A folder of images that holds `ROW`'s."""
    make_root((folder := tmp_path_factory.mktemp("images")) / ROW["instance_id"])
    return folder


@pytest.fixture(scope="module", params=["bubblewrap", "overlay"])
def backend(request, bubblewrap):
    """tests/integration has the other back ends."""
    if request.param == "overlay" and not layout.has_overlays(bubblewrap.executable()):
        pytest.skip("overlays need bubblewrap 0.11")
    return Bubblewrap(overlay=request.param == "overlay", processes=64)
