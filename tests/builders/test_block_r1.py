import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance
from typer.testing import CliRunner

import etude
from etude import EtudeError
from etude.builders.block_r1 import build, contained, distance
from etude.cli import app
from etude.runs.evaluation import Cell, EvaluationFolder
from etude.runs.logs import Log
from etude.tasks.task import Task

FIXTURES = Path(__file__).parents[1] / "fixtures"
VECTORS = json.loads((FIXTURES / "block-schedules.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluations(domains, split="train"):
    """The folders of models a and b, from rows and rewards laid out as in the vectors. A list is several samples."""
    for side in "ab":
        folder = EvaluationFolder(side)
        folder.begin({"model": {"name": side}, "split": split, "samples": 1, "tasks": {key: {} for key in domains}}, {})
        for domain, stored in domains.items():
            for example in stored["examples"]:
                problem, index = example["example_id"], example["orig_idx"]
                entry = {"problem": problem, "domain": domain, "index": index, "best_score": stored.get("best", 1)}
                content = [{"row": row, "prompt": row["prompt"]} for row in stored["train"][index : index + 1]]
                folder.manifest(domain).append([entry | (content[0] if content else {})])
                for size, scores in example[side].items():
                    folder.attempts(Cell(None, 256, domain, int(size))).append(
                        {
                            "problem": problem,
                            "sample": sample,
                            "score": score,
                            "error": "down" if score is None else None,
                        }
                        for sample, score in enumerate(scores if isinstance(scores, list) else [scores])
                    )
    return Path("a"), Path("b")


def one_domain(*rewards, texts=None, **more):
    texts = texts or [f"question {index}." for index in range(len(rewards))]
    examples = [{"example_id": str(index), "orig_idx": index, "a": a, "b": b} for index, (a, b) in enumerate(rewards)]
    return {"sums": {"train": [{"prompt": text} for text in texts], "examples": examples, **more}}


def written(column=None):
    return [row[column] if column else row for row in Log(Path("out/train.jsonl"))]


def command(*arguments):
    return CliRunner().invoke(app, ["blocks", "build", *arguments])


@pytest.mark.parametrize("case", VECTORS["dataset_build"], ids=lambda case: case["name"])
def test_the_rows_and_metadata_are_block_r1s(case):
    keep = "none" if "no_filter_a_gt_b" in case["flags"] else "lenient"
    dedup = "dedup_substring" in case["flags"]
    meta = build(*evaluations(VECTORS["dataset_input"]), Path("out"), case["block_sizes"], keep, dedup)
    assert json.dumps(written()) == json.dumps(case["expected"]["train"])  # the order of the columns too
    assert meta == json.loads(Path("out/META.json").read_text())

    expected = dict(case["expected"]["meta"])
    assert meta.get("dedup", {}).get("total_removed") == expected.pop("dedup", {}).get("total_removed")
    # Block-R1's counts of kept rows still include those that it dropped as duplicates.
    expected["total_kept"] -= dedup
    for domain, counts in expected.pop("per_domain").items():
        own = meta["per_domain"][domain]
        assert own["kept"] == written("br1_domain").count(domain)
        assert {key: own[key] for key in counts} | {"kept": own["kept"] + own["skipped_duplicate"]} == counts
    assert {key: meta[key] for key in expected} == expected
    assert meta["total_kept"] == len(written())


def test_rows_without_a_signal_are_reported_and_the_strict_filter_drops_them():
    evaluations(VECTORS["dataset_input"])
    lenient = command("a", "b", "--out", "lenient")
    assert "8 of 11 rows kept. In 37.5% of them sizes tie" in lenient.stdout
    assert json.loads(Path("lenient/META.json").read_text())["per_domain"]["gsm8k"]["no_gap"] == 2
    assert json.loads(command("a", "b", "--out", "out", "--filter", "strict", "--json").stdout)["total_kept"] == 5
    assert min(written("br1_delta_a_minus_b")) > 0


def test_samples_are_averaged_without_rounding_a_tie_away_or_counting_a_broken_verifier():
    thirds = {"4": [1, 0, 0], "8": [1, 1, 1]}, {"4": [0, 0, 0], "8": [1, 1, 0]}  # 1 - 2/3 > 1/3 in floats
    broken = {"4": [0, 1], "8": [1, None]}, {"4": 0, "8": 0}
    unjudged = {"4": 1, "8": None}, {"4": 0, "8": 0}
    meta = build(*evaluations(one_domain(thirds, broken, unjudged)), Path("out"))
    assert written("br1_best_block_size") == [4, 8]
    assert (meta["per_domain"]["sums"]["ties"], meta["per_domain"]["sums"]["skipped_missing_reward"]) == (1, 1)


def test_rewards_are_shares_of_the_best_score():
    build(*evaluations(one_domain(({"4": 1, "8": 5}, {"4": -1, "8": 0.5}), best=2)), Path("out"))
    assert written("br1_per_block_reward_a") + written("br1_per_block_reward_b") == [
        {"4": 0.5, "8": 1},
        {"4": 0, "8": 0.25},
    ]


def test_a_question_anywhere_inside_another_is_a_duplicate():
    """Block-R1 compares only the first, middle and last 48 characters."""
    long = " ".join(map(str, range(200)))
    build(*evaluations(one_domain(*[({"4": 1, "8": 0},) * 2] * 2, texts=[long[70:170], long])), Path("out"), dedup=True)
    assert written("prompt") == [long]


@given(st.lists(st.text("ab", min_size=1, max_size=6), max_size=12), st.sampled_from([1, 20]))
def test_contained_texts_are_those_that_comparing_every_pair_finds(texts, stretch):
    texts = ["".join(letter * stretch for letter in text) for text in texts]
    assert contained(texts) == {one for one in texts for other in texts if one != other and one in other}


@given(*[st.lists(st.integers(1, 9), min_size=3, max_size=3)] * 2)
def test_the_distance_is_wassersteins_over_the_sorted_sizes(one, other):
    counts = (dict(zip(("64", "4", "16"), own, strict=True)) for own in (one, other))
    assert distance(*counts) == pytest.approx(wasserstein_distance([1, 0, 0.5], [1, 0, 0.5], one, other))


def test_mistakes_are_named_and_another_data_set_is_never_overwritten():
    evaluations(one_domain(({"4": 1, "8": 1}, {"4": 0, "8": 0})))
    assert command("a", "b", "--out", "out").exit_code == command("a", "b", "--out", "out").exit_code == 0
    before = written()
    for arguments, message in (
        ("a b --out out --sizes 8,4", "holds a data set of other"),
        ("a b --out out --filter strict", "holds a data set of other"),
        ("b a --out new", "Name the teacher first"),
        ("a b --out new --sizes 4,16", "They share [4, 8]"),
        ("a b --out new --sizes big", "takes numbers"),
        ("a out --out new", "not an etude evaluation"),
    ):
        done = command(*arguments.split())
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert (written(), Path("new").exists()) == (before, False)


def test_held_out_rows_never_become_training_rows():
    with pytest.raises(EtudeError, match="split=train"):
        build(*evaluations(VECTORS["dataset_input"], split="test"), Path("out"))


def test_from_attempts_to_training_each_completion_is_judged_alone_against_its_whole_row():
    """Block-R1 judges against the answer's first character, and scores the end of a padded prompt as completion."""
    seen = []

    def verifier(completion, row):
        seen.append((row["answer"], completion))
        return len(completion) / 100

    rows = [{"prompt": "a" + " b" * number, "answer": str(40 + number)} for number in range(3)]
    parts = {"mine": {"name": "custom", "train": rows, "test": False, "verifier": verifier}}
    parts["sums"] = {"name": "checksum", "generate": {"train": 40}, "template": "{question}", "partial_credit": 1}
    shared = {"sampling": {"max_tokens": 4}, "model.dtype": "float32"}
    settings = {"task": {"name": "mix", "tasks": parts}, "split": "train", "block_sizes": [1, 4], "problems": 3}
    for out, model, batch in (("a", "llada", 8), ("b", "llada", 1)):
        model = FIXTURES / "checkpoints" / model
        etude.evaluate(model, out=out, quiet=True, sampler_batch=batch, **settings, **shared)
    assert {answer for answer, _ in seen} == {"40", "41", "42"}
    assert sorted(seen[:6]) == sorted(seen[6:])  # beside longer prompts, and alone

    build(Path("a"), Path("b"), Path("out"), sizes=[4, 1])
    source = Task.parse(parts["sums"]).problems("train")
    assert all(source[row["br1_orig_idx"]].prompt == row["prompt"] for row in written()[3:])
    assert [entry["best_score"] for entry in EvaluationFolder("a").manifest("mix")] == [1] * 3 + [2] * 3

    task = {"name": "block_r1", "train": "out", "tasks": parts}
    blocks = {"name": "block_r1", "size": 2}
    run = etude.train(
        model=str(model), task=task, blocks=blocks, steps=1, prompts_per_step=6, eval=False, quiet=True, **shared
    )
    assert run.metrics[0]["blocks/4"] == 1
    assert {"mine/reward", "sums/reward"} < run.metrics[0].keys()
