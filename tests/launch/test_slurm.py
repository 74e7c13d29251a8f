"""What the scripts ask for. tests/integration/test_slurm.py runs them."""

import pytest
from typer.testing import CliRunner

from etude.cli import app
from etude.launch import slurm


@pytest.mark.parametrize(
    ("command", "asks_for_gpus"),
    [
        (["train", "recipe.toml"], False),
        (["train", "recipe.toml", "model.device=auto"], True),
    ],
)
def test_on_a_cluster_with_gpus_a_job_asks_for_them_if_it_uses_them(recipe, monkeypatch, command, asks_for_gpus):
    monkeypatch.chdir(recipe.parent)
    monkeypatch.setattr(slurm, "_cluster_has_gpus", lambda: True)
    assert CliRunner().invoke(app, [*command, "--slurm", "job.sh", "--nodes", "2", "--processes", "4"]).exit_code == 0
    script = (recipe.parent / "job.sh").read_text().splitlines()
    assert {"#SBATCH --nodes=2", "#SBATCH --ntasks-per-node=4"} <= set(script)
    assert [line for line in script if "--gpus" in line] == ["#SBATCH --gpus-per-node=4"] * asks_for_gpus


def test_a_job_takes_more_nodes_for_its_servers(recipe, monkeypatch):
    monkeypatch.chdir(recipe.parent)
    command = ["train", "recipe.toml", "servers.vllm.nodes=3", "servers.vllm.program=sh", "--nodes", "2"]
    assert CliRunner().invoke(app, [*command, "--slurm", "job.sh"]).exit_code == 0
    assert "#SBATCH --nodes=5" in (recipe.parent / "job.sh").read_text().splitlines()


@pytest.mark.parametrize(
    ("vllm", "gpus"), [([], 6), (["gpus=6,7"], 8), (["nodes=1"], 6), (["nodes=1", "tensor_parallel=4"], 8)]
)
def test_a_job_asks_for_the_gpus_of_its_servers_too(recipe, monkeypatch, vllm, gpus):
    monkeypatch.chdir(recipe.parent)
    monkeypatch.setattr(slurm, "_cluster_has_gpus", lambda: True)
    settings = ["model.device=auto", *(f"servers.vllm.{each}" for each in ("program=sh", *vllm))]
    command = ["train", "recipe.toml", *settings, "--processes", "6", "--slurm"]
    assert CliRunner().invoke(app, [*command, "job.sh"]).exit_code == 0
    assert f"#SBATCH --gpus-per-node={gpus}" in (recipe.parent / "job.sh").read_text().splitlines()
    lagging = CliRunner().invoke(app, [*command, "lagging.sh", "max_lag=1"])
    assert ("max_lag must be 0" in lagging.stderr) == (not vllm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nodes", "2"], "--slurm"),
        (["--slurm", "recipe.toml"], "exists"),
        (["--slurm", "job.sh", "stpes=3"], "steps"),
        (["--gpu-memory", "80"], "--dry-run"),
        (["--dry-run", "parallel.experts=2"], "sharded"),
        (["--dry-run", "parallel.shard=true", "parallel.tensor=2"], "adapter"),
        (["--slurm", "job.sh", "--processes", "6", "model.lora=false", "parallel.tensor=4"], "does not divide 6"),
    ],
)
def test_a_mistake_is_named_and_writes_no_script(recipe, monkeypatch, options, message):
    monkeypatch.chdir(recipe.parent)
    refused = CliRunner().invoke(app, ["train", "recipe.toml", *options])
    assert (refused.exit_code, message in refused.stderr) == (2, True)
    assert not (recipe.parent / "job.sh").exists()
