import json
import math
import zlib
from pathlib import Path

import pytest

import etude
from etude import EtudeError
from etude.blocks.schedule import Schedule
from etude.rollout.generation import generate
from etude.runs.run import RunFolder
from tests.outcomes import outcome

OBJECTIVES = ["d1", "wd1", "gdpo", "mdpo", "stable_drl", "espo", "just_grpo", "d2", "opsd", "gdsd"]
SCHEDULES = {
    "fixed": {"size": 3},
    "b1": {"instruction": "mark"},
    "block_grpo": {"sizes": [2, 4], "instruction": "{legend}"},
    "block_memory": {"sizes": [2, 4]},
    "r1": {"sizes": [2, 4]},
    "block_r1": {},
}
COMBINED = [
    {"name": "r1", "sizes": [4, 8], "prototypes": True, "b1": {"instruction": "mark"}},
    {"name": "block_r1", "b1": {"instruction": "mark"}},
]
ROWS = [
    {"prompt": "one", "solution": "a\nbc\nd", "br1_best_block_size": 4},
    {"prompt": "three", "solution": "ef\ng", "br1_best_block_size": 8},
]
TEST_ROWS = [{"prompt": "two"}, {"prompt": "four"}]


def scattered(completion, row):
    return zlib.crc32(completion.encode()) % 3 / 2


def settings_of(name):
    return {"name": name, **SCHEDULES[name]}


def train(out, model, blocks, objective="d1", **settings):
    defaults = {"steps": 2, "prompts_per_step": 2, "group_size": 4, "optimizer": {"lr": 1e-3}, "eval": False}
    defaults |= {"sampling": {"max_tokens": 8, "steps": 4}, "rows": ROWS, "test_rows": TEST_ROWS}
    defaults |= {"reward": scattered, "quiet": True}
    model = {"device": "cpu", "dtype": "float32", "lora": False, **model}
    objective = {"name": objective, "epochs": 1}
    return etude.train(out=out, model=model, blocks=blocks, objective=objective, **defaults | settings)


def attempts(run):
    return [attempt for step in (1, 2) for attempt in RunFolder(run.path).rollouts(step)]


@pytest.fixture(scope="module")
def students(tmp_path_factory):
    """A bidirectional and a block-causal model that have begun to learn b1's marker."""
    folder, models = tmp_path_factory.mktemp("students"), {}
    for kind, size in (("bidirectional", False), ("block_causal", 4)):
        scratch = {"scratch": {"width": 16, "layers": 1, "heads": 2, "block_size": size}}
        settings = {"steps": 15, "group_size": 1, "optimizer": {"lr": 0.02}}
        run = train(folder / kind, scratch, settings_of("b1"), "sft", **settings)
        models[kind] = {"name": run.export(folder / f"{kind}-model")}
    return models


def test_every_schedule_is_covered():
    assert sorted(SCHEDULES) == Schedule.names()


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_objective_trains_under_every_schedule(tmp_path, students, objective, schedule):
    # As on a chessboard, so that every objective and every schedule meets both kinds of attention.
    model = list(students.values())[(OBJECTIVES.index(objective) + list(SCHEDULES).index(schedule)) % 2]
    run = train(tmp_path / "run", model, settings_of(schedule), objective)
    assert [step["step"] for step in run.metrics] == [1, 2]
    assert all(math.isfinite(step["loss"]) and not step["nonfinite_updates"] for step in run.metrics)
    assert any(step["grad_norm"] > 0 for step in run.metrics)
    assert_decoded_as_planned(run)


@pytest.mark.parametrize("objective", ["mdpo", "espo", "stable_drl"])
def test_b1s_reward_reaches_the_objectives_for_which_upstream_drops_it(tmp_path, students, objective):
    unrewarded = settings_of("b1") | {"descent": 0, "count": 0}
    [plain], [rewarded] = (
        train(tmp_path / name, students["block_causal"], blocks, objective, steps=1).metrics
        for name, blocks in (("plain", unrewarded), ("rewarded", settings_of("b1")))
    )
    assert (plain["block_reward"], plain["pass_rate"]) == (0, rewarded["pass_rate"])
    assert rewarded["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-3)


def assert_decoded_as_planned(run):
    blocks, made = run.config["blocks"], attempts(run)
    is_marked, label = blocks["name"] == "b1" or "b1" in blocks, int(blocks["name"] == "block_grpo")
    sizes = {"fixed": [3], "b1": [4], "block_r1": [4, 8]}.get(blocks["name"]) or blocks["sizes"]
    assert sorted({attempt["denoising"]["block_size"] for attempt in made}) == sizes
    were_cut = []
    for attempt in made:
        size, ends, revealed = (attempt["denoising"][key] for key in ("block_size", "block_ends", "revealed_at"))
        for end in ends[:-1]:
            assert max(revealed[:end]) < min(step for step in revealed[end:] if step is not None)
        even = [*range(label or size, 8 + label, size), 8 + label]
        were_cut.append(ends != even[: len(ends)])
        assert ("shaping" in attempt) == is_marked
        assert attempt["reward"] == attempt["score"] + attempt.get("shaping", {}).get("blocks", 0)
        assert not label or attempt["completion"].startswith(str(size))
    assert any(were_cut) == is_marked


@pytest.mark.parametrize("blocks", [*map(settings_of, SCHEDULES), *COMBINED], ids=[*SCHEDULES, "r1+b1", "block_r1+b1"])
def test_a_schedule_shapes_the_blocks_and_resumes_exactly(tmp_path, students, blocks):
    model, settings = students["block_causal"], {"eval": {"every": 1}, "checkpoint_every": 1}
    train(tmp_path / "broken", model, blocks, steps=1, **settings)
    runs = [train(tmp_path / name, model, blocks, **settings) for name in ("broken", "unbroken")]
    assert outcome(runs[0].path) == outcome(runs[1].path)
    states = [RunFolder(run.path).checkpoints.state(2)["blocks"] for run in runs]
    assert states[0] == states[1]
    assert bool(states[0]) == (blocks["name"] in ("r1", "block_memory"))
    assert_decoded_as_planned(runs[0])

    task = {"name": "custom", "test": TEST_ROWS, "verifier": scattered}
    results = etude.evaluate(runs[0].path, task=task, model={"dtype": "float32"}, out=tmp_path / "eval", quiet=True)
    during, after = (
        {attempt["problem"]: (attempt["tokens"], attempt["denoising"], attempt["passes"]) for attempt in made}
        for made in (RunFolder(runs[0].path).eval_attempts(2), results.attempts())
    )
    assert during == after
    assert results.rows[0]["passes"] == sum(passes for *_, passes in after.values()) / 2


@pytest.mark.parametrize("name", ["r1", "block_memory"])
def test_evaluation_and_generation_use_what_the_run_learnt(tmp_path, students, capsys, name):
    def evaluated(model, out, **settings):
        task = {"name": "arithmetic", "test_size": 2}
        results = etude.evaluate(model, task=task, out=tmp_path / out, **settings)
        return {attempt["denoising"]["block_size"] for attempt in results.attempts()}

    run = train(tmp_path / "run", students["bidirectional"], settings_of(name), steps=1)
    file = run.path / "checkpoints/step-000001/state.json"
    state = json.loads(file.read_text())
    for cluster in state["blocks"].get("clusters", {}).values():
        cluster["values"][-1] = 9
    for slot in state["blocks"].get("slots", ()):
        slot[-1] = 9
    file.write_text(json.dumps(state))
    assert evaluated(run.path, "learnt") == {4}
    passes = generate(
        run.path, "?", {"sampling.steps": 1, "sampling.suppress_stop": "forbid"}, raw=False, checkpoint=None
    )[1].passes
    assert passes == 2
    assert "learnt nothing" not in capsys.readouterr().err
    assert evaluated(run.path, "start", checkpoint=0) == {32 if name == "r1" else 2}
    assert "learnt nothing" in capsys.readouterr().err
    with pytest.raises(EtudeError, match=r"blocks\.sizes differs"):
        evaluated(run.path, "changed", blocks={"sizes": [2, 8]})


@pytest.mark.parametrize("name", ["b1", "block_grpo"])
def test_sft_teaches_the_marker_and_the_size_token_and_verifiers_see_neither(tmp_path, name):
    def is_exact(completion, row):
        return completion == row["solution"]

    settings = {"steps": 50, "group_size": 1, "prompts_per_step": 4, "checkpoint_every": 50, "eval": {"every": 50}}
    settings |= {"optimizer": {"lr": 0.01}, "sampling": {"max_tokens": 10, "steps": 10}}
    settings |= {"rows": ROWS[:1], "test_rows": ROWS[:1], "reward": is_exact}
    run = train(tmp_path / "run", {"scratch": {"width": 32, "layers": 1}}, settings_of(name), "sft", **settings)
    [attempt] = RunFolder(run.path).eval_attempts(50)
    assert attempt["correct"]
    assert run.generate("one") == "a\nbc\nd"
    if name == "b1":
        assert (attempt["completion"], attempt["denoising"]["block_ends"]) == ("a\\block\nbc\\block\nd", [2, 6, 10])
    else:
        assert attempt["completion"] == f"{attempt['denoising']['block_size']}a\nbc\nd"
        assert [run.metrics[0][key] for key in ("blocks/2", "blocks/4")] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("kind", "blocks", "is_idle"),
    [
        *(("bidirectional", settings_of(name), name not in ("b1", "block_grpo")) for name in SCHEDULES),
        ("bidirectional", COMBINED[1], False),
        ("block_causal", settings_of("block_r1"), False),
    ],
)
def test_just_grpo_warns_exactly_when_the_schedule_changes_nothing(tmp_path, students, capsys, kind, blocks, is_idle):
    plain = train(tmp_path / "plain", students[kind], {}, "just_grpo", steps=1, quiet=False)
    assert "changes nothing" not in capsys.readouterr().err
    run = train(tmp_path / "run", students[kind], blocks, "just_grpo", steps=1, quiet=False)
    assert ("changes nothing in training" in capsys.readouterr().err) == is_idle
    assert (run.metrics[0]["grad_norm"] == pytest.approx(plain.metrics[0]["grad_norm"], rel=1e-5)) == is_idle
    for attempt in RunFolder(run.path).rollouts(1):
        assert attempt["denoising"]["revealed_at"] == list(range(attempt["passes"]))


def test_rows_without_a_size_are_reported_and_a_missing_marker_refused(tmp_path, students, capsys):
    train(tmp_path / "bare", students["bidirectional"], "block_r1", steps=1, rows=[{"prompt": "?"}], quiet=False)
    assert "found no size in the column br1_best_block_size" in capsys.readouterr().err
    with pytest.raises(EtudeError, match="could never end a block"):
        train(tmp_path / "run", {"name": Path(__file__).parents[1] / "fixtures/checkpoints/llada"}, "b1")
    assert not (tmp_path / "run").exists()
