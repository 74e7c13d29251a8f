import csv
import io
import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from etude.cli import app
from etude.launch import slurm
from etude.report.comparison import Comparison
from etude.runs.sweep import GridCell, Outcome, SweepFolder
from etude.sweep import running
from etude.sweep.cell import fault_in
from etude.sweep.curves import charts_of
from etude.sweep.grid import Job, read_grid, shipped_sweeps

GRID = """
steps = 2
prompts_per_step = 2
group_size = 2
eval = false
model.scratch = { width = 16, layers = 1, heads = 2 }
task = { name = "custom", train = "rows.jsonl", test = "rows.jsonl", verifier = "reward.py:reward" }
objective = { name = "d1", epochs = 1 }
sampling.max_tokens = 4

[grid]
blocks = [{ name = "fixed", size = 2 }, { label = "r1", blocks = { name = "r1", sizes = [2, 4] } }]
seed = [0, 1]
"""
FIRST = "fixed-size-2_seed-0"


@pytest.fixture(autouse=True)
def grid(tmp_path, monkeypatch):
    """It lies in another folder than the working one, and its rows beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    folder = Path("my $grid")
    folder.mkdir()
    (folder / "rows.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    (folder / "reward.py").write_text("def reward(completion, row): return True")
    (folder / "grid.toml").write_text(GRID)
    return folder / "grid.toml"


def command(*arguments):
    return CliRunner().invoke(app, ["sweep", *map(str, arguments)])


def statuses(out="sweeps/grid"):
    return {cell.name: outcome.status for cell, outcome in SweepFolder(out).outcomes()}


def test_a_sweep_goes_on_past_failures_and_ends_in_one_table(grid):
    lost = '{ label = "lost", task.train = "./none.jsonl" }'
    axis = f'grid.blocks=[{lost}, "fixd", {{ label = "r1", blocks = {{ name = "r1", sizes = [2, 4] }} }}]'
    done = command(grid, axis, "evaluate.checkpoint=all", "checkpoint_every=1", "keep_checkpoints=2")
    assert done.exit_code == 1, done.output
    assert list(statuses().values()) == ["failed"] * 4 + ["done"] * 2
    assert "lost_seed-0 failed: task.train" in done.stdout
    assert "fixd_seed-1 failed: There is no schedule 'fixd'" in done.stdout
    assert done.stdout == command(grid, "--table").stdout

    rows = list(csv.DictReader(Path("sweeps/grid/results.csv").read_text().splitlines()))
    assert [(row["blocks"], row["weights"], row["custom"], row["seeds"]) for row in rows] == [
        ("r1", f"step {step}", "100.00", "2") for step in (1, 2)
    ]
    assert "| r1 | step 2 | 100.0 ± 0.0 |" in Path("sweeps/grid/results.md").read_text()
    assert (
        r"r1 & step 2 & custom & 100.0 & 100.0 & 100.0 & 100.0 to 100.0" in Path("sweeps/grid/results.tex").read_text()
    )
    assert {"Training reward", "Training pass rate, %"} <= set(
        ElementTree.parse("sweeps/grid/curves.svg").getroot().itertext()
    )
    folder = SweepFolder("sweeps/grid")
    cell, outcome = folder.outcomes()[-1]
    assert (folder.run(cell).config()["seed"], "step 2/2" in folder.log(cell).read_text()) == (1, True)
    evaluated = json.loads((folder.cell_path(cell) / outcome.evaluation / "results.json").read_text())
    assert evaluated["settings"]["blocks"]["name"] == "r1"

    again = command(
        grid, axis, "evaluate.checkpoint=all", "checkpoint_every=1", "keep_checkpoints=2", "--only=blocks=r1"
    )
    assert (again.exit_code, again.stderr, again.stdout) == (0, "", done.stdout)
    assert "r1_seed-0  pending" in command(grid, axis, "steps=3", "--dry-run").stdout


def test_a_failure_is_stored_without_secrets(grid, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "planted77123")
    (grid.parent / "reward.py").write_text("import os\nraise RuntimeError('401 for ' + os.environ['JUDGE_KEY'])")
    assert "401 for $JUDGE_KEY" in command(grid).stderr
    assert Outcome("failed", error="401 for planted77123").error == "401 for $JUDGE_KEY"


@pytest.fixture
def no_workers(monkeypatch):
    def in_this_process(jobs, work, free):
        with monkeypatch.context() as patch:
            patch.setattr(os, "dup2", lambda *descriptors: None)
            for stream in (sys.stdout, sys.stderr):
                patch.setattr(stream, "fileno", lambda: 0, raising=False)
            yield from [(job, work(job)) for job in jobs]

    monkeypatch.setattr(running, "run_all", in_this_process)


@pytest.mark.parametrize(("begun_in", "passes"), [(1, 4), (2, 8)])
def test_a_sweep_that_began_with_the_same_passes_at_every_length_keeps_them(grid, no_workers, begun_in, passes):
    folder = SweepFolder("sweeps/grid")
    folder.lay_out([])
    folder.mark({}, format=begun_in)
    command(grid, "sampling.steps=4", "evaluate.lengths=8", "--cells", FIRST)
    assert (folder.format, folder.outcomes()[0][1].rows[0]["passes"]) == (begun_in, passes)


def test_an_edited_reward_is_refused_in_a_cell_that_was_done_unless_it_is_accepted(grid, no_workers):
    assert "100.0" in command(grid, "--cells", FIRST).stdout
    (grid.parent / "reward.py").write_text("def reward(completion, row): return False")
    refused = command(grid, "--cells", FIRST)
    assert (refused.exit_code, "reward.py changed" in refused.stdout, "100.0" in refused.stdout) == (1, True, False)
    accepted = command(grid, "--cells", FIRST, "--accept-changes")
    folder = SweepFolder("sweeps/grid")
    cell, outcome = folder.outcomes()[0]
    assert (accepted.exit_code, outcome.rows[0]["pass@1"]) == (0, 0)
    assert [change["name"] for change in folder.run(cell).changes] == ["reward.py"]
    assert "--accept-changes" in Path(command(grid, "--slurm", "--accept-changes").stdout.strip()).read_text()


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        ([], ["--gres=gpu:1"]),
        (["model.device=cpu"], []),
        (["grid.model.device=cpu,auto"], ["--gres=gpu:1"]),
        (["slurm.gres=false"], []),
        (["slurm.gpus_per_node=a100:1"], ["--gpus-per-node=a100:1"]),
    ],
)
def test_an_array_asks_for_a_gpu_if_a_cell_uses_one(grid, monkeypatch, options, asked):
    monkeypatch.setattr(slurm, "_cluster_has_gpus", lambda: True)
    script = Path(command(grid, *options, "--slurm").stdout.strip()).read_text()
    assert [word for word in script.split() if word.startswith(("--gres", "--gpus"))] == asked


def test_an_array_has_the_given_options_and_leaves_out_the_cells_that_are_done(grid):
    options = ["slurm.partition=short", "--slurm", "--jobs=2", "--out=all cells"]
    command(grid, *options)
    folder = SweepFolder("all cells")
    folder.record(folder.cells()[0], Outcome("done"))
    script = Path(command(grid, *options).stdout.strip()).read_text()
    wanted = {"#SBATCH --array=0-2%2", "#SBATCH --partition=short", '#SBATCH --job-name="all cells"'}
    assert (wanted <= set(script.splitlines()), FIRST in script) == (True, False)


def test_an_array_never_has_more_tasks_than_slurm_allows(grid, monkeypatch):
    monkeypatch.setattr(slurm, "LARGEST_ARRAY", 3)
    script = Path(command(grid, "--slurm").stdout.strip()).read_text()
    assert "--array=0-2\n" in script
    assert f"  {FIRST},r1_seed-1\n" in script


def test_workers_get_a_gpu_each_and_outlive_a_crash(monkeypatch):
    Path("work.py").write_text("""
import os
from etude.runs.sweep import Outcome
def work(job):
    if job.cell.name == "crash":
        os.kill(os.getpid(), 9)
    return Outcome("done", error=os.environ["CUDA_VISIBLE_DEVICES"])
""")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    jobs = [Job(GridCell(name, {}, ""), {}) for name in ("first", "second", "crash", "last")]
    ended = running.run_all(jobs, __import__("work").work, running.slots(None))
    notes = {job.cell.name: outcome.error for job, outcome in ended}
    assert (notes["first"], notes["second"], notes["last"] in "35") == ("3", "5", True)
    assert "SIGKILL" in notes["crash"]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in running.slots(3)] == ["3", "5", "3"]
    del sys.modules["work"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=3", "Set grid.seed"),
        ("grid.objective.name=d1,d2 objective=wd1", "Set grid.objective.name"),
        ("grid.optimizer.lr=1,2 optimizer={lr=3}", "Set grid.optimizer.lr"),
        ("grid.seed=[]", "has no values"),
        ("grid.seed=1,1", "'1' twice"),
        ("grid.blocks=a/b,A-b", "share the folder"),
        ("grid=false", "no [grid] table"),
        ("stps=3", "Did you mean 'steps'"),
        ("evaluate.sample=3", "Did you mean 'samples'"),
        ("train=false", "model.name must say"),
        ("--only block=r1", "Did you mean 'blocks'"),
        ("--only blocks=b1", "has no value 'b1'"),
        ("--only seed=0 --only seed=1", "No cell passes"),
        ("--cells none", "has no cell 'none'"),
        ("--out .", "is not an etude sweep"),
        ("--table", "is not an etude sweep"),
        (" ".join(f"grid.key{axis}=[0,1]" for axis in range(40)), "the limit is 20,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(grid, arguments, message):
    done = command(grid, *arguments.split())
    assert (done.exit_code, done.stdout, list(Path().iterdir())) == (2, "", [grid.parent])
    assert message in done.stderr


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ({"grid.objective.name": ["d2", "wd1"]}, ["d2", "wd1"]),
        ({"grid.objective": ["d2", "wd1"]}, ["d2", "wd1"]),
        ({"objective.name": "wd1"}, ["wd1"]),
    ],
)
def test_naming_a_component_never_drops_an_axis_of_its_settings(grid, overrides, names):
    grid.write_text(f"{GRID}objective.epochs = [2, 3]")
    jobs = read_grid(grid, overrides).jobs
    found = {(job.settings["objective"]["name"], job.settings["objective"]["epochs"]) for job in jobs}
    assert found == {(name, epochs) for name in names for epochs in (2, 3)}


def test_an_axis_within_another_is_added_to_it(grid):
    assert list(read_grid(grid, {"grid.blocks.size": [2, 4]}).jobs[0].cell.axes) == ["blocks", "seed", "blocks.size"]
    assert list(read_grid(grid, {"grid.blocks.name": ["b1"]}).jobs[0].cell.axes) == ["blocks.name", "seed"]


def test_values_typed_in_a_shell_name_the_same_cells_as_those_in_a_file(grid):
    grid.write_text(f"{GRID}optimizer.lr = [1e-6, 3e-6]\nmodel.lora = [true, false]")
    typed = read_grid(grid, {"grid.seed": "0,1", "grid.optimizer.lr": "1e-6,3e-6", "grid.model.lora": "true,false"})
    assert [job.cell for job in typed.jobs] == [job.cell for job in read_grid(grid, {}).jobs]
    assert {job.settings["optimizer"]["lr"] for job in typed.select(["optimizer.lr=3e-6"], [])} == {3e-6}


@pytest.mark.parametrize("option", ['slurm.comment="a\\nrm x"', "slurm.Time=1", "slurm.time=[1]", "slurm=0"])
def test_an_option_cannot_become_a_line_of_the_script(grid, option):
    done = command(grid, option, "--slurm")
    assert (done.exit_code, "slurm" in done.stderr, list(Path().rglob("*.sh"))) == (2, True, [])


@pytest.mark.parametrize("name", shipped_sweeps())
def test_every_value_on_every_axis_of_a_shipped_sweep_is_sound(name):
    jobs = read_grid(name, {"model.name": "student", "task.train": "data"} if name == "schedules" else {}).jobs
    sample = {value: job for job in jobs for value in job.cell.axes.items()}
    sample |= {(job.cell.axes.get("objective"), job.cell.axes.get("blocks")): job for job in jobs}
    assert {fault for job in sample.values() if (fault := fault_in(job))} == set()


def result(rates, step=7, **axes):
    usual = {"max_tokens": 8, "block_size": None, "passes": 4.0, "metrics": {}, "verifier_errors": 0, "overlap": 0}
    rows = [{"task": task, "pass@1": rate, "score": rate, "step": step, **usual} for task, rate in rates.items()]
    return GridCell("cell", axes, ""), Outcome("done", rows)


def test_seeds_are_pooled_and_single_domain_runs_share_a_row():
    outcomes = [
        result({task: rate}, step=10 + seed, objective="d1", task=task, seed=str(seed))
        for task, rates in (("math", [0.1, 0.2, 0.6]), ("code", [0.5, 0.5]))
        for seed, rate in enumerate(rates)
    ]
    [line] = Comparison.of(outcomes).lines
    assert {key: line.text(key) for key in line.figures} == {
        "math": "30.0 ± 26.5",
        "code": "50.0 ± 0.0",
        "mean": "32.5 ± 3.5",
        "passes": "4.0 ± 0.0",  # the mean is of the seeds that have both
    }
    assert line.seeds == "2-3"
    mixed = result({"math": 1, "code": 1}, objective="d1", task="mix", seed="0")
    assert [line.labels["task"] for line in Comparison.of([*outcomes, mixed]).lines] == ["math", "code", "mix"]


def test_a_domain_without_a_pass_rate_in_one_cell_is_compared_by_reward_beside_what_broke():
    outcomes = [result({"notes": 1.0}, objective=name) for name in ("grpo", "dapo")]
    for (_, outcome), changes in zip(
        outcomes, [{}, {"pass@1": None, "score": -0.25, "verifier_errors": 1}], strict=True
    ):
        outcome.rows[0].update(problems=4, samples=1, **changes)
    assert [line.split() for line in str(Comparison.of(outcomes)).splitlines()[:3]] == [
        ["objective", "notes", "reward", "notes", "broken", "passes", "seeds"],
        ["grpo", "1.000", "0.0", "4.0", "1"],
        ["dapo", "-0.250", "25.0", "4.0", "1"],
    ]


def test_a_label_stays_text_in_a_spreadsheet_and_in_markdown():
    table = Comparison.of([result({"@sum": 1}, model=label) for label in ("=1+1", "a|<b>\nc")])
    header, first, _ = csv.reader(io.StringIO(table.csv()))
    assert (header[1], first[0]) == ("'@sum", "'=1+1")
    assert "| a\\|\\<b\\> c | 100.0 |" in table.markdown()


def test_each_seed_has_a_column_beside_the_mean_and_its_interval():
    rates = {"d1": [0.1, 0.2, 0.6], "wd1": [0.5]}
    table = Comparison.of(
        [
            result({"math": rate}, objective=name, seed=str(seed))
            for name in rates
            for seed, rate in enumerate(rates[name])
        ]
    )
    # 30 ± 4.303 x 26.46 / sqrt(3)
    assert "| objective | figure | seed 0 | seed 1 | seed 2 | mean | 95% interval |" in table.markdown()
    assert "| d1 | math | 10.0 | 20.0 | 60.0 | 30.0 | -35.7 to 95.7 |" in table.markdown()
    assert r"wd1 & math & 50.0 & - & - & 50.0 & - \\" in table.latex()
    titles = ["math", "math seed 0", "math seed 2", "math low", "math high", "passes seed 0"]
    assert [[row[title] for title in titles] for row in csv.DictReader(io.StringIO(table.csv()))] == [
        ["30.00", "10.00", "60.00", "-35.72", "95.72", "4.00"],
        ["50.00", "50.00", "", "", "", "4.00"],
    ]


def test_a_label_stays_text_in_latex():
    outcomes = [result({"a_b": 1}, model=label) for label in ("[x] & 5% --y", r"\input{z}")]
    table = Comparison.of([*outcomes, (GridCell("bad", {"model": "m"}, ""), Outcome("failed", error="a\n\\bye"))])
    lines = table.latex().splitlines()
    assert lines[2].startswith(r"model & a\_b &")
    assert [line.partition(" & ")[0] for line in lines[4:6]] == [r"{[}x{]} \& 5\% -{}-y", r"\textbackslash{}input\{z\}"]
    assert lines[-1] == r"% bad failed: a \bye"


def test_curves_pool_the_seeds_of_each_setting_under_its_own_label():
    folder, name = SweepFolder("sweep"), "a<script>&\x00"
    cells = [
        GridCell(f"cell-{place}", {"objective": objective, "seed": seed}, "")
        for place, (objective, seed) in enumerate([(name, "0"), (name, "1"), ("d1", "0")])
    ]
    assert charts_of(folder, cells) is None
    for cell, rewards in zip(cells, ([0, 0], [0, 1], [0.5, None]), strict=True):
        (run := folder.run(cell)).path.mkdir(parents=True)
        run.mark({})
        run.metrics.write({"step": step, "reward": reward} for step, reward in enumerate(rewards, 1))
    svg = ElementTree.fromstring(charts_of(folder, cells))
    assert r"a<script>&\x00" in svg.itertext()
    band, line, single = (
        [float(point.split(",")[1]) for point in svg.findall(f".//{{*}}{tag}")[place].get("points").split()]
        for tag, place in (("polygon", 0), ("polyline", 0), ("polyline", 1))
    )
    assert single == [line[1]] == [(min(band) + max(band)) / 2]
    assert line[0] == max(band)
