"""etude's scripts under a real Slurm. It needs root, to make the nodes' namespaces."""

import os
import sys
from pathlib import Path

import pytest

import etude
from etude.runs.run import RunFolder
from etude.runs.saved_work import saved_work
from etude.runs.sweep import SweepFolder
from tests import tiny
from tests.integration.cluster import PROGRAMS, cluster_in, wait_for

# In a job's first turn it hangs after STALL_AFTER calls, so that the work outlasts any time limit.
REWARD = """
import os, pathlib, socket, time
def vowels(completion, row):
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    with (calls := pathlib.Path(__file__).with_name(f"calls{task}-{socket.gethostname()}")).open("a") as file:
        file.write(".")
    if calls.stat().st_size > float(os.environ.get("STALL_AFTER", "inf")) and "SLURM_RESTART_COUNT" not in os.environ:
        calls.with_name(f"stalled{task}").touch()
        time.sleep(600)
    return completion.count("a") / 2
"""
SETTINGS = {"steps": 4, "eval": False, "checkpoint_every": 100, "task.timeout": 600}
OVERRIDES = [f"{key}={str(value).lower()}" for key, value in SETTINGS.items()]
ETUDE = (sys.executable, "-m", "etude")


@pytest.fixture(scope="module")
def slurm(program, tmp_path_factory):
    folders = dict.fromkeys(str(Path(program(name)).parent) for name in PROGRAMS)
    if os.getuid():
        pytest.skip("needs root, to make network namespaces")
    folder = tmp_path_factory.mktemp("slurm")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_"))]:
            patch.delenv(name)
        patch.setenv("PATH", os.pathsep.join([*folders, os.environ["PATH"]]))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        with cluster_in(folder) as cluster:
            yield cluster


@pytest.fixture(autouse=True)
def project(slurm, recipe, monkeypatch):
    (recipe.parent / "reward.py").write_text(REWARD)
    monkeypatch.chdir(recipe.parent)
    yield
    slurm("scancel", "--me")
    print(*(path.read_text() for path in Path().glob("**/*.log")))


def test_a_job_on_two_nodes_is_warned_saves_is_requeued_and_finishes(slurm, monkeypatch):
    system, out = 'it\'s $(touch injected) `x` "y"', "my $run"
    where = ["--out", out, "--nodes", "2", "--slurm", "job.sh"]
    slurm(*ETUDE, "train", "recipe.toml", *OVERRIDES, "model.device=auto", f"task.system={system}", *where)
    monkeypatch.setenv("STALL_AFTER", "16")  # two steps of one group on each node
    job = slurm.submit("--time=2", "job.sh")
    assert slurm.ending(job) == ("COMPLETED", 1)
    assert "Saved step 2" in Path(f"slurm-{job}.log").read_text()
    assert {path.name for path in Path().glob("calls-*")} == {"calls-node-a", "calls-node-b"}
    assert not Path("injected").exists()

    monkeypatch.delenv("STALL_AFTER")
    unbroken = etude.train("recipe.toml", out="unbroken", quiet=True, **SETTINGS, **{"task.system": system})
    for figure in ("step", "reward", "grad_norm"):
        expected = [step[figure] for step in unbroken.metrics]
        assert [step[figure] for step in RunFolder(out).metrics] == pytest.approx(expected, rel=1e-3)


def test_a_job_that_is_too_short_for_one_step_is_not_requeued(slurm, monkeypatch):
    slurm(*ETUDE, "train", "recipe.toml", *OVERRIDES, "--slurm", "job.sh")
    monkeypatch.setenv("STALL_AFTER", "0")
    job = slurm.submit("--time=1", "job.sh")
    assert slurm.ending(job) == ("FAILED", 0)
    assert slurm.job(job)["RunTime"] > "00:00:45"
    assert "Raise --time" in Path(f"slurm-{job}.log").read_text()


def test_a_crash_on_one_node_is_not_blamed_on_the_time_limit(slurm):
    crash = "import os, socket\nif socket.gethostname() == 'node-b':\n    os._exit(3)\n"
    Path("reward.py").write_text(crash + REWARD)
    slurm(*ETUDE, "train", "recipe.toml", *OVERRIDES, "--nodes", "2", "--slurm", "job.sh")
    job = slurm.submit("job.sh")
    assert slurm.ending(job) == ("FAILED", 0)
    log = Path(f"slurm-{job}.log").read_text()
    assert "node-b: task 1: Exited with exit code 3" in log
    assert "Raise --time" not in log


def test_a_cancelled_job_saves_and_is_not_requeued(slurm, monkeypatch):
    slurm(*ETUDE, "train", "recipe.toml", *OVERRIDES, "--out", "run", "--slurm", "job.sh")
    monkeypatch.setenv("STALL_AFTER", "16")
    job = slurm.submit("job.sh")
    wait_for(Path("stalled").exists)
    slurm("scancel", job)
    assert slurm.ending(job) == ("CANCELLED", 0)
    assert RunFolder("run").checkpoints.steps() == [1]


def test_an_evaluation_is_requeued_after_some_attempts(slurm, model, monkeypatch):
    task = ["task.name=custom", "task.test=test.jsonl", "task.verifier=reward.py:vowels", "task.timeout=600"]
    slurm(*ETUDE, "eval", model(), *task, "sampling.max_tokens=4", "sampler_batch=1", "--slurm", "job.sh")
    monkeypatch.setenv("STALL_AFTER", "4")
    job = slurm.submit("job.sh")
    wait_for(lambda: Path("stalled").exists() and saved_work(Path("evals")), 120)
    slurm("scancel", "--signal=TERM", job)
    assert slurm.ending(job) == ("COMPLETED", 1)
    assert saved_work(Path("evals")) == 7


def test_one_task_of_a_sweep_is_requeued_without_the_others(slurm, monkeypatch):
    Path("grid.toml").write_text('extends = "recipe.toml"\ngrid.seed = [0, 1]')
    script = slurm(*ETUDE, "sweep", "grid.toml", *OVERRIDES, "model.device=auto", "--out=all & $cells", "--slurm")
    monkeypatch.setenv("STALL_AFTER", "16")
    array = slurm.submit(script)
    wait_for(lambda: Path("stalled0").exists() and Path("stalled1").exists())
    assert slurm.job(f"{array}_1")["JobId"] == array  # so its own id also names the whole array
    for task in (1, 0):
        assert slurm.job(f"{array}_0")["Restarts"] == "0"
        slurm("scancel", "--signal=TERM", f"{array}_{task}")
        wait_for(lambda task=task: slurm.job(f"{array}_{task}")["Restarts"] == "1")
    assert [slurm.ending(f"{array}_{task}") for task in (0, 1)] == [("COMPLETED", 1)] * 2

    folder = SweepFolder("all & $cells")
    for cell, outcome in folder.outcomes():
        assert (outcome.status, [step["step"] for step in folder.run(cell).metrics]) == ("done", [1, 2, 3, 4])
        assert "after step 1" in folder.log(cell).read_text()


def test_one_job_runs_a_sharded_learner_on_one_node_and_vllm_on_the_other(slurm, program, tmp_path):
    shape = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}  # as vLLM needs
    base = tiny.save_model(tmp_path / "base", initializer_range=0.05, **shape)
    Path("reward.py").write_text(REWARD.replace('completion.count("a") / 2', "len(completion) / 8"))  # which varies
    settings = [f"model.name={base}", "model.lora=false", "steps=2", "eval=false", "optimizer.lr=0.001"]
    servers = ["servers.vllm.nodes=1", f"servers.vllm.program={program('vllm')}"]
    slurm(*ETUDE, "train", "recipe.toml", *settings, *servers, "--out", "run", "--processes", "2", "--slurm", "job.sh")
    assert slurm.ending(slurm.submit("job.sh")) == ("COMPLETED", 0)
    assert {path.name for path in Path().glob("calls-*")} == {"calls-node-a"}
    assert "node-b" in Path("run/vllm/server-0.log").read_text()
    steps = list(RunFolder("run").metrics)
    assert [step["grad_norm"] > 0 and step["sampler_gap"] < 1e-3 for step in steps] == [True, True]
