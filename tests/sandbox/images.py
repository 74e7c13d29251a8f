"""A small image in R2E-Gym's layout, made from this machine's own files, and engines that keep to a private folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from etude.sandbox import layout
from etude.sandbox.backends import Apptainer, Bubblewrap, Docker, Podman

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
import unittest, calc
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
    programs = [Path(shutil.which(name, path="/usr/bin:/bin")) for name in _PROGRAMS.split()]
    needed = re.findall(
        r"(/\S+) \(0x", subprocess.run(["ldd", python, *programs], capture_output=True, text=True).stdout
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


def require(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"{command[0]} cannot run here: {done.stderr.strip()[-200:]}")


@contextmanager
def private_podman(folder):
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/s"\nrunroot = "{folder}/r"\n'
    (folder / "storage.conf").write_text(storage + '[storage.options.overlay]\nskip_mount_home = "true"\n')
    # By default, root's containers ask for higher limits than a root without CAP_SYS_RESOURCE can give.
    (folder / "containers.conf").write_text('[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        for remote in ("CONTAINER_HOST", "CONTAINER_CONNECTION"):
            patch.delenv(remote, raising=False)
        yield


@contextmanager
def private_docker(folder):
    """A daemon of the tests' own. The machine's, if it has one, is never spoken to."""
    if os.getuid() or not shutil.which("dockerd"):
        pytest.skip("needs dockerd, and root to start one")
    (folder / "daemon.json").write_text("{}")
    places = [f"--data-root={folder}/d", f"--exec-root={folder}/e", f"--pidfile={folder}/pid", f"-H=unix://{folder}/s"]
    offline = ["--bridge=none", "--iptables=false", "--ip-forward=false", f"--config-file={folder}/daemon.json"]
    hidden = ["unshare", "--mount", "--net", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-"]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("DOCKER_HOST", f"unix://{folder}/s")
        patch.setenv("DOCKER_CONFIG", str(folder))
        patch.delenv("DOCKER_CONTEXT", raising=False)
        daemon = subprocess.Popen([*hidden, "dockerd", *places, *offline], stdout=log, stderr=log)
        try:
            while daemon.poll() is None and not (folder / "s").exists():
                time.sleep(0.1)
            require("docker", "version")
            yield
        finally:
            daemon.terminate()
            daemon.wait()


@pytest.fixture(scope="module", params=["bubblewrap", "overlay", "apptainer", "podman", "docker"])
def backend(request, images, tmp_path_factory):
    """Each back end that can run here, with `ROW`'s image."""
    root, name = images / ROW["instance_id"], request.param
    if name in ("bubblewrap", "overlay"):
        backend = request.getfixturevalue("bubblewrap")
        if name == "overlay" and not layout.has_overlays(backend.executable()):
            pytest.skip("overlays need bubblewrap 0.11")
        yield Bubblewrap(overlay=name == "overlay", processes=64)
    elif name == "apptainer":
        require("apptainer", "exec", "--containall", "--writable-tmpfs", "--net", "--network", "none", root, "true")
        yield Apptainer(processes=64)
    else:
        folder = tmp_path_factory.mktemp("e")
        with (private_podman if name == "podman" else private_docker)(folder):
            require(name, "images")
            archive = shutil.make_archive(folder / "root", "tar", root)
            require(name, "import", archive, NAME)
            require(name, "run", "--rm", "--pull", "never", "--network", "none", NAME, "true")
            yield (Podman if name == "podman" else Docker)(processes=64)
