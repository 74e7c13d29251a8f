import json
import socket
import tempfile
from pathlib import Path
from typing import ClassVar

import pyarrow
import pyarrow.parquet
import pytest

from etude.core.errors import EtudeError
from etude.core.records import Verdict
from etude.data.sources import Hub
from etude.tasks.dataset import DatasetTask


class Spelling(DatasetTask):
    name: str = "spelling"
    columns: ClassVar[tuple[str, ...]] = ("word",)
    instruction: ClassVar[str] = "Be brief."
    partial_metric: ClassVar[str] = "letters"
    format_metric: ClassVar[str] = "lower"

    def default_source(self, split):
        return Hub("nobody/spelling", "easy", "train" if split == "train" else "validation")

    def question(self, row):
        return f"Spell {row['word']}."

    def solution(self, row):
        return row["word"] if row["word"].isalpha() else None

    def grade(self, completion, row):
        letters = sum(map(str.__eq__, completion, row["word"])) / len(row["word"])
        correct = completion == row["word"]
        return Verdict(correct, float(correct), {"letters": letters, "lower": float(completion.islower())})


def rows(*words):
    return [{"word": word} for word in words]


def words(task, split="train"):
    return [problem.row["word"] for problem in task.problems(split)]


def write(path, *words):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(*words)), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows(*words)))
    return path


def test_problems_are_a_sequence():
    problems = Spelling(train=rows("a", "b", "c")).problems("train")
    assert (problems[-1].prompt, problems[-1].domain, problems[-1].solution) == (
        "Spell c.\n\nBe brief.",
        "spelling",
        "c",
    )
    assert list(problems[::-1]) == list(problems)[::-1]
    with pytest.raises(IndexError):
        problems[3]


def test_ids_are_unique_and_follow_their_rows():
    def ids(*words):
        return sorted((problem.id, problem.row["word"]) for problem in Spelling(train=rows(*words)).problems("train"))

    assert ids("a", "b", "a", "c", "a") == ids("c", "a", "a", "a", "b")
    assert len(dict(ids("a", "b", "a", "c", "a"))) == 5
    assert set(ids("a", "b")) < set(ids("z", "b", "a"))


def test_a_limit_samples_the_same_rows_in_any_order():
    many = [f"w{number}" for number in range(100)]
    chosen = words(Spelling(train=rows(*many), train_limit=10))
    assert len(chosen) == 10
    assert chosen != many[:10]
    assert words(Spelling(train=rows(*many[::-1]), train_limit=10)) == chosen[::-1]


def test_hooks_select_rows():
    class Selective(Spelling):
        def keep(self, row, split):
            return row["word"] != ""

        def prepare(self, row, number):
            return {"word": f"{row['word']}{number}"}

        def choose(self, count, split):
            return range(count - 1) if split == "train" else [count - 1]

    task = Selective(train=rows("a", "", "b", "c"), test=rows("a", "", "b", "c"))
    assert (words(task), words(task, "test")) == (["a0", "b2"], ["c3"])


def test_a_task_can_make_its_rows():
    class Made(Spelling):
        def default_source(self, split):
            return ({"word": word} for word in "ab") if split == "train" else None

    task = Made()
    task.check()
    assert (words(task), words(task, "test")) == (["a", "b"], [])


def test_editing_a_file_does_not_disturb_loaded_rows(tmp_path):
    task = Spelling(train=write(tmp_path / "a.jsonl", "old"))
    problems = task.problems("train")
    write(tmp_path / "a.jsonl", "new", "newer")
    assert problems[0].row == {"word": "old"}
    assert words(task.model_copy()) == ["new", "newer"]


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"word": " "}', "'word' is empty"), ('{"word": NaN}', "'word' is empty"), ('{"wrd": "a"}', "no column 'word'")],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"word": "a"}\n\n' + line)
    with pytest.raises(EtudeError, match=rf"a\.jsonl, line 3: .*{message}"):
        Spelling(train=tmp_path / "a.jsonl").problems("train")


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(EtudeError, match=r"a\.jsonl has no train rows"):
        Spelling(train=write(tmp_path / "a.jsonl")).problems("train")


def test_check_names_a_missing_file(tmp_path):
    write(tmp_path / "words.jsonl", "a")
    with pytest.raises(EtudeError, match=r"task\.test: .*wrods\.jsonl does not exist. Did you mean 'words\.jsonl'"):
        Spelling(test=str(tmp_path / "wrods.jsonl")).check()
    with pytest.raises(EtudeError, match="does not exist"):
        Spelling(train="data/words.jsonl").check()


def test_a_folder_gives_the_files_named_after_the_split(tmp_path):
    write(tmp_path / "easy/train-00000-of-00002.parquet", "a")
    write(tmp_path / "easy/train-00001-of-00002.parquet", "b")
    write(tmp_path / "easy/validation-00000-of-00001.parquet", "c")
    write(tmp_path / "easy/test-00000-of-00001.parquet", "unlabelled")
    write(tmp_path / "hard/train-00000-of-00001.parquet", "other")
    task = Spelling(train=tmp_path, test=tmp_path)
    assert (words(task), words(task, "test")) == (["a", "b"], ["c"])


def test_a_folder_never_passes_one_split_off_as_another(tmp_path):
    write(tmp_path / "test.jsonl", "a")
    with pytest.raises(EtudeError, match="no file for the train split"):
        Spelling(train=tmp_path).check()


def test_a_copy_from_the_hub_is_read_by_its_card(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write(tmp_path / "copy/one.parquet", "a", "b")
    write(tmp_path / "copy/two.parquet", "c")
    files = "[{split: train, path: one.parquet}, {split: validation, path: two.parquet}]"
    (tmp_path / "copy/README.md").write_text(f"---\nconfigs:\n- config_name: easy\n  data_files: {files}\n---\n")
    task = Spelling(train=tmp_path / "copy", test=tmp_path / "copy")
    assert (words(task), words(task, "test")) == (["a", "b"], ["c"])


@pytest.mark.parametrize("files", [None, "train/*.parquet"])
def test_an_unreachable_hub_names_the_setting(monkeypatch, files):
    class Remote(Spelling):
        def default_source(self, split):
            return Hub("nobody/spelling", files=files)

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        Remote().check()
        with pytest.raises(EtudeError, match=r"(?s)Cannot load the data set nobody/spelling.*set task\.train to"):
            Remote().problems("train")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("Q: {question}", "Q: Spell {cat}."),
        ("{word} {{word}}", "{cat} {word}"),
        (
            r"{question} Use \boxed{word}, \boxed{} or \frac{a}{b}",
            r"Spell {cat}. Use \boxed{word}, \boxed{} or \frac{a}{b}",
        ),
        ('{question} Reply {"a": 1}', 'Spell {cat}. Reply {"a": 1}'),
    ],
)
def test_templates(template, prompt):
    assert Spelling(train=rows("{cat}"), template=template).problems("train")[0].prompt == prompt


def test_a_template_with_an_unknown_column_is_refused():
    with pytest.raises(EtudeError, match=r"row 1: task\.template uses \{wrd\}.*Did you mean 'word'"):
        Spelling(train=rows("a"), template="{wrd}").problems("train")


def test_shots_precede_every_prompt_and_leave_training():
    task = Spelling(train=rows("a", "b", "a"), test=rows("c"), shots=1, system="Help.", template="{word}?")
    assert words(task) == ["b"]
    turns = [(message["role"], message["content"]) for message in task.problems("test")[0].prompt]
    assert turns == [("system", "Help."), ("user", "a?"), ("assistant", "a"), ("user", "c?")]


def test_examples_come_inline_or_from_a_file(tmp_path):
    (tmp_path / "shots.csv").write_text("question,solution\nSpell x.,x\n")
    inline = Spelling(train=rows("a"), examples=[{"question": "Spell x.", "solution": "x"}])
    prompt = inline.problems("train")[0].prompt
    assert [message["content"] for message in prompt] == ["Spell x.\n\nBe brief.", "x", "Spell a.\n\nBe brief."]
    assert Spelling(train=rows("a"), examples=str(tmp_path / "shots.csv")).problems("train")[0].prompt == prompt


@pytest.mark.parametrize(("given", "message"), [("a", "there are 1 training rows"), ("a1", "worked solutions")])
def test_shots_that_cannot_be_made_are_refused(given, message):
    with pytest.raises(EtudeError, match=message):
        Spelling(train=rows(*given), shots=2).problems("train")


@pytest.mark.parametrize(
    ("completion", "correct", "plain", "weighted"),
    [("abcd", True, 1, 1.6), ("abxx", False, 0, 0.35), ("X", False, 0, 0)],
)
def test_partial_credit_and_format_never_change_correct(completion, correct, plain, weighted):
    for weights, score in [({}, plain), ({"partial_credit": 0.5, "format_reward": 0.1}, weighted)]:
        task = Spelling(train=rows("abcd"), **weights)
        verdict = task.judge(task.problems("train")[0], completion)
        assert (verdict.correct, verdict.score) == (correct, pytest.approx(score))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"partial_credit": 0.5}, "partial_credit would do nothing"),
        ({"format_reward": 0.5}, "format_reward would do nothing"),
        ({"test": False, "test_limit": 5}, "test_limit would do nothing"),
        ({"template": "{{question}}"}, "every prompt would be the same"),
        ({"shots": 1, "examples": [{"question": "a", "solution": "b"}]}, "Keep one"),
        ({"train": 3}, "should be a file"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(table, message):
    class Strict(Spelling):
        partial_metric: ClassVar[None] = None
        format_metric: ClassVar[None] = None

    with pytest.raises(EtudeError, match=message):
        Strict.parse(table)


def test_settings_survive_being_stored(tmp_path):
    task = Spelling(train=write(tmp_path / "a.jsonl", "a"), test=False, examples=[{"question": "a", "solution": "b"}])
    assert Spelling.parse(task.to_table()) == task
    assert not Spelling.parse(task.to_table()).problems("test")


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(EtudeError, match=f"{tempfile.gettempdir()}: No space left.*TMPDIR"):
        Spelling(train=rows("a")).problems("train")[0]
