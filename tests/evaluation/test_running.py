import json
import os
import shutil
import signal
import socket
import tomllib
from pathlib import Path

import pytest
import tomli_w
from typer.testing import CliRunner

import etude
from etude import EtudeError
from etude.cli import app
from etude.evaluation.resolving import resolve
from etude.evaluation.running import run_evaluation
from etude.evaluation.suite import SUITE
from etude.launch.interruption import Interrupted
from etude.rollout.generation import generate
from tests import tiny
from tests.sandbox.fixtures import sandbox  # noqa: F401

ROWS = [{"prompt": f"what is {number} + 1?", "answer": str(number + 1)} for number in range(7)]
SHORT = {"sampling": {"max_tokens": 4}}
NO_MODEL = "./no-such-model"


def has_vowel(completion, row):
    return bool(set(completion) & set("aeiou"))


def write_rows(path, rows):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def evaluate(model, verifier=has_vowel, rows=ROWS, **settings):
    task = {"name": "custom", "test": rows, "verifier": verifier}
    return etude.evaluate(model, **{"task": task, "out": "out", "quiet": True, **SHORT, **settings})


def command(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)])


def outcomes(results):
    return sorted((each["problem"], each["sample"], each["tokens"], each["correct"]) for each in results.attempts())


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(model, out, **settings):
    usual = {"steps": 2, "prompts_per_step": 3, "group_size": 4, "checkpoint_every": 1, "keep_checkpoints": 9}
    return etude.train(model=model, out=out, quiet=True, **{**usual, **SHORT, **settings})


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """A run whose held-out rows share two problems with its training rows."""
    folder = tmp_path_factory.mktemp("trained")
    rows = {"rows": write_rows(folder / "a.jsonl", ROWS[:4]), "test_rows": write_rows(folder / "b.jsonl", ROWS[2:])}
    return train(model(), folder / "run", reward="number", **rows).path


def with_task(run, change):
    copy = Path(shutil.copytree(run, "copy")).absolute()
    config = tomllib.loads((copy / "config.toml").read_text())
    (copy / "config.toml").write_text(tomli_w.dumps(config | {"task": change(config["task"])}))
    return copy


def test_every_problem_counts_once_and_the_figures_are_those_of_the_attempts(model):
    results = evaluate(model(), samples=3, sampler_batch=4)
    attempts, [row] = list(results.attempts()), results.rows
    assert len({(each["problem"], each["sample"]) for each in attempts}) == len(attempts) == 21
    assert 0 < row["pass@1"] == pytest.approx(sum(has_vowel(each["completion"], {}) for each in attempts) / 21)
    assert row["pass^3"] < row["pass@1"] < row["pass@3"]
    assert row["total_tokens"] == sum(len(each["tokens"]) for each in attempts)
    assert {(each["model"], each["max_tokens"]) for each in attempts} == {(model(), 4)}
    assert "temperature=1.0" in str(results)
    assert json.loads(Path("out/results.json").read_text())["results"][0]["pass@1"] == row["pass@1"]


def test_one_sample_is_greedy_and_each_length_is_its_own_row(model):
    results = evaluate(model(), lengths=[2, 5], sampling={}, problems=2)
    assert [(row["max_tokens"], row["problems"]) for row in results.rows] == [(2, 2), (5, 2)]
    assert "decoding: temperature=0.0 samples=1 seed=0" in str(results)
    last = list(results.attempts())[-1]
    assert last["completion"] == etude.generate(model(), last["prompt"], sampling={"max_tokens": 5})


def test_the_training_split_is_attempted_under_the_ids_that_training_uses(trained):
    results = etude.evaluate(trained, split="train", samples=2, quiet=True)
    drawn = {json.loads(line)["problem"] for log in trained.glob("rollouts/train-*") for line in log.open()}
    assert {each["problem"] for each in results.attempts()} == drawn
    assert [(row["problems"], row["overlap"]) for row in results.rows] == [(4, None)]
    assert "split: train" in str(results)
    write_rows("data/gsm8k/train.jsonl", [{"question": "1 + 0?", "answer": "#### 1"}])
    assert etude.evaluate(trained, split="train", data="data", quiet=True).rows[0]["problems"] == 1


def test_each_block_size_is_its_own_row_and_more_can_be_added():
    llada = Path(__file__).parents[1] / "fixtures/checkpoints/llada"
    judged = []

    def verifier(completion, row):
        judged.append(row)
        return True

    evaluate(llada, verifier, block_sizes="1,4")
    results = evaluate(llada, verifier, block_sizes=[1, 2, 4])
    assert [(row["block_size"], row["problems"]) for row in results.rows] == [(1, 7), (2, 7), (4, 7)]
    assert len(judged) == 21
    assert all(each["denoising"]["block_ends"][0] == each["block_size"] for each in results.attempts())
    assert "block size" in str(results)


@pytest.mark.parametrize("share", [0.01, 0.4, 0.9999])
def test_a_log_cut_anywhere_resumes_with_nothing_doubled_or_lost(model, share):
    whole = outcomes(evaluate(model(), samples=3, **{"model.dtype": "float32"}))
    [log] = Path("out/attempts").rglob("*.jsonl")
    log.write_bytes(log.read_bytes()[: int(share * log.stat().st_size)])
    assert outcomes(evaluate(model(), samples=3, sampler_batch=2, **{"model.dtype": "float32"})) == whole


def test_ctrl_c_keeps_finished_waves_and_only_the_rest_is_judged_again(model):
    judged = []

    def verifier(completion, row):
        judged.append(row)
        if len(judged) == 5:
            os.kill(os.getpid(), signal.SIGINT)
        return True

    with pytest.raises(Interrupted):
        evaluate(model(), verifier, sampler_batch=1)
    before = len(judged)
    assert len(outcomes(evaluate(model(), verifier, sampler_batch=1))) == 7
    assert len(judged) == before + 3


def test_attempts_that_broke_the_verifier_are_counted_kept_and_retried_on_request(model):
    down = {row["answer"] for row in ROWS}

    def verifier(completion, row):
        assert row["answer"] not in down, "the judge is down"
        return True

    with pytest.raises(EtudeError, match=r"every attempt.*the judge is down"):
        evaluate(model(), verifier)
    down = {"1", "2"}
    results = evaluate(model(), verifier, retry=True)
    assert (results.rows[0]["pass@1"], results.rows[0]["verifier_errors"]) == (1, 2)
    assert "29% of attempts broke the verifier and are left out" in str(results)
    down = set()
    assert evaluate(model(), verifier).rows[0]["verifier_errors"] == 2
    results = evaluate(model(), verifier, retry=True)
    assert (len(outcomes(results)), results.rows[0]["verifier_errors"]) == (7, 0)


def test_a_retry_samples_only_what_broke_and_goes_on_under_another_timeout(model):
    Path("reward.py").write_text(
        "from pathlib import Path\n"
        "def reward(completion, row):\n"
        "    with Path(__file__).with_name('calls').open('a') as calls:\n"
        "        calls.write('.')\n"
        "    assert completion < 'm' or Path(__file__).with_name('mended').exists()\n"
        "    return True\n"
    )
    task = ["task.name=custom", f"task.test={write_rows('rows.jsonl', ROWS[:3])}", "task.verifier=reward.py:reward"]
    arguments = [model(), *task, "samples=4", "sampling.max_tokens=2", "--json"]
    broken = json.loads(command(*arguments).stdout)["results"][0]["verifier_errors"]
    attempts = [json.loads(line) for log in Path("evals").rglob("custom.jsonl") for line in log.open()]
    assert len({(each["problem"], each["error"] is None) for each in attempts}) > 3, "no problem has both kinds"
    Path("mended").touch()
    [row] = json.loads(command(*arguments, "task.timeout=99", "--retry").stdout)["results"]
    assert (row["verifier_errors"], len(Path("calls").read_text())) == (0, 12 + broken)


def test_overlap_is_not_counted_on_rows_that_changed_since_the_run(trained):
    edited = write_rows("edited.jsonl", ROWS[:1])
    [row] = etude.evaluate(with_task(trained, lambda task: task | {"train": edited}), quiet=True).rows
    assert row["overlap"] is None


def test_other_settings_rows_or_weights_are_refused_in_the_same_folder(model):
    copy = shutil.copytree(model(), "./model")
    before = outcomes(evaluate(copy))
    with pytest.raises(EtudeError, match=r"sampling\.temperature: 0\.0 -> 0\.5"):
        evaluate(copy, sampling={"temperature": 0.5})
    with pytest.raises(EtudeError, match="the rows of custom changed"):
        evaluate(copy, rows=ROWS[1:])
    assert outcomes(evaluate(copy)) == before
    shutil.copy(Path(tiny.save_model("other", initializer_range=0.3), "model.safetensors"), copy)
    with pytest.raises(EtudeError, match="the weights changed"):
        evaluate(copy)


def test_the_default_folder_resumes_the_same_evaluation_and_keeps_others_apart(model):
    Path("reward.py").write_text("def reward(completion, row): return True")
    task = ["task.name=custom", f"task.test={write_rows('rows.jsonl', ROWS[:1])}", "task.verifier=reward.py:reward"]
    first, again = (command(model(), *task, "sampling.max_tokens=2", "--json") for _ in range(2))
    assert first.stdout == again.stdout
    assert ("Loading" in first.stderr, "Loading" in again.stderr) == (True, False)
    Path("reward.py").write_text("def reward(completion, row): return False")
    edited = json.loads(command(model(), *task, "sampling.max_tokens=2", "--json").stdout)
    assert edited["out"] != json.loads(first.stdout)["out"]


def test_a_default_folder_from_before_a_setting_existed_is_found_and_resumed(model):
    arguments = [model(), "task.name=custom", f"task.test={write_rows('rows.jsonl', ROWS[:1])}", "lengths=2", "--json"]
    made = Path(json.loads(command(*arguments).stdout)["out"])
    older = made.rename(made.with_name(f"{made.name[:-8]}0123abcd"))  # other keys give another digest
    config = tomllib.loads((older / "config.toml").read_text())
    del config["seed"], config["model"]["describe_tools"], config["tasks"]["custom"]["holdout"]
    (older / "config.toml").write_text(tomli_w.dumps(config))

    assert json.loads(command(*arguments, "seed=1").stdout)["out"] != str(older)
    resumed = command(*arguments)
    assert json.loads(resumed.stdout)["out"] == str(older)
    assert "Loading" not in resumed.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give either one task"),
        ("task=sudoku tasks=math", "Give either one task"),
        ("task=sudoku samples=2 sampling.temperature=0", "greedy"),
        ("task=sudoku sampling.top_p=0.9", "greedy"),
        ("task=sudoku lengths=8,16 sampling.max_tokens=8", "Keep one"),
        ("task=sudoku lengths=0", "lengths"),
        ("task=sudoku block_sizes=4,8 blocks.size=4", "Keep one"),
        ("task=sudoku block_sizes=4,16 lengths=8,16", "longer than a completion of 8"),
        ("task=aime split=train", "no training rows"),
        ("task=sudoku sample=2", "Did you mean 'samples'"),
        ("task=sudoku model.name=other", "first argument"),
        ("task=sudoku --checkpoint best", "is not a run"),
        ("task=sudoku data=.", "no subfolder"),
        ("data=.", "no subfolder"),
        ("tasks=sudoku,mth", "Did you mean 'math'"),
        ("tasks=suite tasks.suite.shots=2", "per task"),
        ("task=s1k", "no held-out rows"),
        ("task=sudoku", "is not a folder"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(arguments, message):
    done = command(NO_MODEL, *arguments.split())
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize("task", [[], ["task=sudoku"]])
def test_a_missing_run_is_named_with_the_nearest_that_exists(trained, task):
    assert "There is no run runs/frist. `etude train`" in command("runs/frist", *task).stderr
    shutil.copytree(trained, "runs/first")
    assert "Did you mean 'runs/first'?" in command("runs/frist", *task).stderr
    assert "elsewhere/first is not a run" in command("elsewhere/first").stderr


def test_every_task_that_cannot_load_is_named_before_the_model_loads():
    write_rows("bad.jsonl", [{"question": "?"}])
    error = command(NO_MODEL, "tasks=gsm8k,sudoku,math", "tasks.gsm8k.test=bad.jsonl", "tasks.math.test=./gone").stderr
    assert "bad.jsonl, line 1" in error
    assert "tasks.math.test: " in error
    assert error.endswith("tasks.gsm8k=false tasks.math=false\n")


def test_the_suite_from_a_file_with_local_copies_and_labelled_variants(model):
    write_rows("here/data/gsm8k/test.jsonl", [{"question": f"{n} + 0?", "answer": f"#### {n}"} for n in range(3)])
    write_rows("here/data/sudoku/test.jsonl", [{"Puzzle": "not read, since both variants generate their own"}])
    dropped = dict.fromkeys(set(SUITE) - {"gsm8k", "sudoku", "guru"}, False)
    tasks = {"suite": True, **dropped, "guru": {"domains": ["math"]}, "sudoku": {"generate": {"test": 4}}}
    tasks["easy"] = {"name": "sudoku", "generate": {"test": 1, "blanks": 2}}
    Path("here/eval.toml").write_text(tomli_w.dumps({"data": "data", "problems": 2, "tasks": tasks, **SHORT}))
    results = etude.evaluate(model(), config="here/eval.toml", quiet=True)
    assert [(row["task"], row["problems"]) for row in results.rows] == [("gsm8k", 2), ("sudoku", 2), ("easy", 1)]
    assert "guru was left out" in str(results)
    fewer = etude.evaluate(model(), config="here/eval.toml", tasks="easy,gsm8k", quiet=True)
    assert [(row["task"], row["problems"]) for row in fewer.rows] == [("easy", 1), ("gsm8k", 2)]


@pytest.mark.usefixtures("sandbox")
def test_every_task_with_real_rows(shared, tmp_path):
    model = tiny.save_model(tmp_path / "long", max_position_embeddings=8192)
    results = etude.evaluate(model, data=shared / "data", problems=1, quiet=True, **SHORT)
    assert [row["task"] for row in results.rows] == [task for task in SUITE if task not in ("gpqa", "guru")]
    assert all(row["length"] > 0 and row["verifier_errors"] == 0 for row in results.rows)


def test_a_run_brings_its_task_length_and_overlap_and_its_checkpoints_are_named(trained):
    done = command(trained, "--checkpoint", "0,best", "--checkpoint", "all", "--json")
    rows = json.loads(done.stdout)["results"]
    assert [(row["step"], row["max_tokens"], row["problems"], row["overlap"]) for row in rows] == [
        (step, 4, 5, 2) for step in (0, 1, 2)
    ]
    assert rows[1]["model"] == str(trained / "checkpoints/step-000001")
    assert etude.evaluate(trained, checkpoint=0, sampling={"temperature": 0.5}, quiet=True).rows[0]["max_tokens"] == 4
    alone = command(rows[1]["model"])
    assert "at step 1, 4 tokens: the run's training rows hold 2 of 5 problems" in alone.stdout
    assert "Loading" not in alone.stderr
    assert "Use latest, best, or 0, 1, 2" in command(trained, "--checkpoint", "7").stderr


def test_a_run_that_trained_further_is_kept_apart_and_one_trained_anew_is_refused(model):
    settings = {"rows": ROWS, "reward": has_vowel, "eval": False, "optimizer": {"lr": 0.1}}
    run = train(model(), "run", **settings).path
    with pytest.raises(EtudeError, match=r"task\.verifier=<Python object has_vowel>"):
        etude.evaluate(run)
    start, end = (evaluate(run, checkpoint=step) for step in (0, "latest"))
    assert outcomes(start) == outcomes(evaluate(model(), out="base")) != outcomes(end)
    before = outcomes(end)
    train(model(), "run", steps=3, **settings)
    assert [row["step"] for row in evaluate(run).rows] == [3]
    assert outcomes(end) == before
    shutil.rmtree(run)
    train(model(), "run", seed=1, **settings)
    with pytest.raises(EtudeError, match="the weights of step 2 changed"):
        evaluate(run)


CODE = """
from pathlib import Path
from etude.tasks.named.custom import Custom
Path(__file__).with_name("ran").touch()
class Mine(Custom): pass
def reward(completion, row): return True
"""


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        (lambda task: task | {"verifier": "mine.py:reward"}, "task.verifier="),
        (lambda task: task | {"name": "mine:Mine"}, "task.name="),
        (lambda task: "mine.py:Mine", "task.name="),
        (lambda task: {"name": "mix", "tasks": {"a": task | {"verifier": "mine:reward"}}}, "task.tasks.a.verifier="),
        (lambda task: {"name": "mix", "tasks": {"template": "mine.py:Mine"}}, "task.tasks.template.name="),
        (lambda task: {"name": "mix", "tasks": {"mine:Mine": {}}}, "task.tasks.mine:Mine.name="),
        (lambda task: {"name": "mix", "tasks": ["mine.py:Mine"]}, "task.tasks.0.name="),
        (lambda task: {"name": "mbpp", "train": False, "sandbox": {"unconfined": 1}}, "task.sandbox.unconfined="),
        (lambda task: {"name": "bugs", "sandbox": {"python": "mine.py"}}, "task.sandbox.python="),
        (lambda task: {"name": "bugs", "harness": {"name": "openhands", "python": "mine.py"}}, "task.harness.python="),
        (lambda task: {"name": "bugs", "harness": {"command": "true", "files": ["mine.py"]}}, "task.harness.files="),
    ],
)
def test_a_runs_code_and_powers_never_take_effect_unasked(trained, change, setting):
    Path("mine.py").write_text(CODE)
    run = with_task(trained, change)
    assert setting in command(run).stderr
    assert command(run, "task=arithmetic", "problems=1").exit_code == 0
    assert not Path("ran").exists()


def test_a_runs_judge_and_its_key_must_each_be_given_again_or_turned_off(trained):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/v1"
        judge = {"url": url, "model": "m", "key_variable": "KEY"}
        run = with_task(trained, lambda _: {"name": "guru", "train": False, "science_judge": judge})
        assert f"task.science_judge.url={url}" in command(run).stderr
        assert "task.science_judge.key_variable=KEY" in command(run, f"task.science_judge.url={url}").stderr
        assert "no held-out rows" in command(run, "task.science_judge=false").stderr


def test_a_runs_class_that_is_named_again_keeps_its_stored_settings(trained):
    Path("mine.py").write_text(CODE)
    run = with_task(trained, lambda task: task | {"name": f"{Path('mine.py').absolute()}:Mine"})
    [row] = json.loads(command(run, "task.name=mine.py:Mine", "--json").stdout)["results"]
    assert (row["task"], row["problems"], row["overlap"]) == ("Mine", 5, 2)


def test_a_mix_of_three_domains_trains_and_is_evaluated_by_domain(tmp_path):
    model = tiny.save_model(tmp_path / "long", max_position_embeddings=1024)
    domains = ["custom", "knights_and_knaves", "sudoku"]
    tasks = {domain: {"generate": {"train": 2, "test": 2}} for domain in domains[1:]}
    tasks["custom"] = {"train": ROWS[:2], "test": ROWS[2:], "verifier": has_vowel}
    run = train(model, "run", task={"name": "mix", "tasks": tasks}, prompts_per_step=6)
    assert all(step["grad_norm"] > 0 for step in run.metrics)
    assert all(f"{domain}/pass_rate" in step for step in run.metrics for domain in domains)
    rows = etude.evaluate(run.path, task={"tasks": {"custom": tasks["custom"]}}, quiet=True).rows
    assert [row["task"] for row in rows] == domains
    for row, logged in zip(rows, run.evals[-3:], strict=True):
        assert (row["metrics"], row["length"], row["overlap"]) == (logged["metrics"], logged["length"], 0)


@pytest.fixture(scope="module")
def denoiser(tmp_path_factory):
    """A run that took 4 passes over 8 tokens."""
    folder = tmp_path_factory.mktemp("denoiser")
    rows = {"rows": write_rows(folder / "a.jsonl", ROWS[:4]), "test_rows": write_rows(folder / "b.jsonl", ROWS[6:])}
    settings = {"steps": 1, "eval": False, "sampling": {"max_tokens": 8, "steps": 4}, "objective": {"epochs": 1}}
    return train({"scratch": {"width": 16, "layers": 1, "heads": 2}}, folder / "run", **rows, **settings).path


def passes(run, out=None, **settings):
    results = run_evaluation(*resolve(run, None, settings), out, retry=False, quiet=True)
    return results.path, [row["passes"] for row in results.rows]


def test_a_table_that_is_emptied_and_given_a_key_keeps_none_of_the_runs(tmp_path):
    name = tiny.save_model(tmp_path / "model")
    tiny.tokenizer("{{ a }}{{ b }}" + tiny.TEMPLATE).save_pretrained(name)
    rows = {"rows": write_rows(tmp_path / "a.jsonl", ROWS[:4]), "test_rows": write_rows(tmp_path / "b.jsonl", ROWS[6:])}
    run = train({"name": name, "chat_options": {"a": 1}}, tmp_path / "run", **rows, steps=1, eval=False).path
    assert resolve(run, None, {"model.chat_options.b": 2})[0].model.chat_options == {"a": 1, "b": 2}
    settings, _ = resolve(run, None, {"model.chat_options": False, "model.chat_options.b": 2})
    assert settings.model.chat_options == {"b": 2}


def test_passes_follow_the_length_unless_they_are_given(denoiser):
    folder, _ = passes(denoiser)
    assert passes(denoiser, lengths=[4, 8, 16]) == (folder, [2, 4, 8])
    assert passes(denoiser, sampling={"max_tokens": 16}) == (folder, [8])
    assert passes(denoiser, lengths=[8, 16], sampling={"steps": 4})[1] == [4, 4]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [({}, 4), ({"max_tokens": 16}, 8), ({"max_tokens": 4}, 2), ({"max_tokens": 16, "steps": 4}, 4)],
)
def test_generating_takes_the_passes_that_evaluating_does(denoiser, sampling, expected):
    _, generation = generate(denoiser, "what is 1 + 1?", {"sampling": sampling}, raw=False, checkpoint=None)
    assert [generation.passes] == passes(denoiser, sampling=sampling)[1] == [expected]


def test_attempts_that_were_stored_with_fixed_passes_never_mix_with_others(denoiser):
    fixed = {"sampling": {"steps": 4}}  # which is stored as release 0.1.0 stored a run's own
    passes(denoiser, out="own length", **fixed)
    assert passes(denoiser, out="own length", lengths=[8, 16])[1] == [4, 8]
    with pytest.raises(EtudeError, match="Set steps_at=8,"):
        passes(denoiser, out="own length", lengths=[16], **fixed)
    assert passes(denoiser, out="own length", lengths=[16], steps_at=8, **fixed)[1] == [8]
    folder, _ = passes(denoiser, lengths=[16], **fixed)
    with pytest.raises(EtudeError, match=r"Set sampling\.steps=4,"):
        passes(denoiser, out=folder, lengths=[16])
    assert passes(denoiser, lengths=[16])[1] == [8]
    assert passes(denoiser, lengths=[16], **fixed) == (folder, [4])
