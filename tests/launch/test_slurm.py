import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from etude.cli import app

STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then printf "node-a\\nnode-b\\n"; else echo "$@" > requeued; fi',
    "srun": 'shift 2; SLURM_PROCID=5 SLURM_LOCALID=1 exec "$@"',
    "python": 'printf "%s\\n" "$RANK/$WORLD_SIZE/$LOCAL_RANK@$MASTER_ADDR" "$@" > started; exit "$ENDING"',
}


@pytest.mark.parametrize(("ending", "is_requeued"), [(0, False), (2, False), (143, True)])
def test_the_script_starts_the_same_command_and_requeues_a_stopped_job(recipe, monkeypatch, ending, is_requeued):
    folder, odd = recipe.parent, 'task.system=it\'s $(touch injected) `x` "y"'
    monkeypatch.chdir(folder)
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    command = ["train", "recipe.toml", odd, "--out", "my run"]
    assert CliRunner().invoke(app, [*command, "--slurm", "job.sh", "--nodes", "2", "--processes", "4"]).exit_code == 0
    script = (folder / "job.sh").read_text().splitlines()
    assert {"#SBATCH --nodes=2", "#SBATCH --ntasks-per-node=4", "#SBATCH --requeue"} <= set(script)

    given = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "node-[a-b]", "ENDING": str(ending)}
    job = subprocess.run(["bash", "job.sh"], env={**given, "PATH": f"{folder}:{os.environ['PATH']}"})
    assert job.returncode == ending
    assert (folder / "started").read_text().splitlines() == ["5/8/1@node-a", "-m", "etude", *command]
    assert (folder / "requeued").exists() == is_requeued
    assert not (folder / "injected").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nodes", "2"], "--slurm"),
        (["--slurm", "recipe.toml"], "exists"),
        (["--slurm", "job.sh", "stpes=3"], "steps"),
        (["--gpu-memory", "80"], "--dry-run"),
        (["--dry-run", "parallel.experts=2"], "sharded"),
        (["--dry-run", "parallel.shard=true"], "servers"),
    ],
)
def test_a_mistake_is_named_and_writes_no_script(recipe, monkeypatch, options, message):
    monkeypatch.chdir(recipe.parent)
    refused = CliRunner().invoke(app, ["train", "recipe.toml", *options])
    assert (refused.exit_code, message in refused.stderr) == (2, True)
    assert not (recipe.parent / "job.sh").exists()
