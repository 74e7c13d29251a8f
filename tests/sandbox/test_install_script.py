"""scripts/install-sandbox, on a PATH whose package managers are stand-ins."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


@pytest.fixture
def install(tmp_path):
    programs = tmp_path / "bin"
    for folder in (programs, tmp_path / "scripts", tmp_path / ".venv"):
        folder.mkdir()
    for name in ("cp", "dirname", "env", "grep", "mkdir", "uname"):
        (programs / name).symlink_to(shutil.which(name))
    script = shutil.copy(Path(__file__).parents[2] / "scripts/install-sandbox", tmp_path / "scripts")

    def run(**stand_ins):
        for name, body in {"id": "echo 1000", "packaged": "echo --size", **stand_ins}.items():
            (programs / name.replace("_", "-")).write_text(f"#!/bin/sh\n{body}\n")
            (programs / name.replace("_", "-")).chmod(0o755)
        return subprocess.run(
            [script], env={"PATH": programs}, cwd=programs, capture_output=True, text=True, check=True
        )

    return run


def test_nothing_happens_when_it_is_there(install):
    assert install(bwrap="echo --size", id="echo 0", apt_get="echo called").stderr == ""


@pytest.mark.parametrize("rights", [{"id": "echo 0"}, {"sudo": 'shift; [ "$1" = true ] || exec "$@"'}])
def test_apt_installs_it(install, rights):
    assert "Installed" in install(apt_get="cp packaged bwrap", **rights).stderr


def test_conda_forge_replaces_a_version_that_is_too_old(install, tmp_path):
    micromamba = 'mkdir -p "$5/bin" && cp packaged "$5/bin/bwrap"'
    assert "Installed" in install(bwrap="echo old", apt_get="exit 1", micromamba=micromamba).stderr
    assert (tmp_path / ".venv/bubblewrap/bin/bwrap").exists()


def test_with_no_way_to_install_it_says_so_and_succeeds(install):
    assert "Could not install" in install(sudo="exit 1", apt_get="cp packaged bwrap").stderr
