import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from etude.runs.run import edits
from etude.runs.user_code import WITHOUT_FILE, code_digests
from etude.tasks.task import Task

FILES = {
    "train.py": """
import functools, math, re, time
from dataclasses import dataclass
import etude
import cleaning
from pack.parse import number
from config import WEIGHTS as PAY, SCALE
from words import *
import limits

STARTED = time.time()
BASE = 3
CONFIG = {"steps": 100, "bonus": BASE * 0.5}
WORD = re.compile("[a-z]+")
seen, calls = [], 0
rate = 1e-5

def make_table(size):
    rate = "own"
    return {rate: size * OFFSET}

OFFSET = 0.125
TABLE = make_table(SCALE + limits.MOST)

def from_tables(completion, row):
    return PAY["format"] + TABLE["own"] + (completion in BANNED)

def unused():
    return "unused"

@functools.cache
def length(text):
    return len(WORD.findall(text)) + 10

def plain(completion, row, floor=0.25):
    global calls
    calls += 1
    seen.append(STARTED)
    import late
    return length(cleaning.clean(completion)) * CONFIG["bonus"] + number(completion) + math.pi in {"a", "b", "c"}

def scaled(factor):
    return lambda completion, row: factor * len(completion)

def capped(completion, row, cap):
    return min(cap, len(completion))

@dataclass
class Judge:
    strictness: float
    asked: int = 0

    def __call__(self, completion, row):
        self.asked += 1
        return self.mark(completion) > self.strictness

    def mark(self, completion):
        return completion.count("!")

class Mine(etude.Task.find("arithmetic")):
    def grade(self, completion, row):
        return etude.Verdict.of("yes" in completion)

def main():
    weights = {"short": 7}
    def local(completion, row):
        return weights["short"]
    return [local, lambda completion, row: completion == "inline"], dict(steps=20)

if False:
    etude.train(steps=CONFIG["steps"])
HELD = [plain, scaled(2), functools.partial(capped, cap=40), Judge(0.75), Mine(), from_tables, *main()[0]]
""",
    "cleaning.py": "from deeper import SPACE\ndef clean(text):\n    return text.strip(SPACE)\n",
    "config.py": "EPOCHS = 5\nSCALE = 6\nWEIGHTS = {'format': 0.2}\n",
    "words.py": "BANNED = ['sorry']\n",
    "limits.py": "MOST = 9\n",
    "deeper.py": "SPACE = ' '\n",
    "late.py": "VALUE = 'late'\n",
    "pack/__init__.py": "",
    "pack/parse.py": "def number(text):\n    return 0\n",
    "pack/reward.py": """
import json
from . import parse

def score(completion, row):  # pays nothing
    import cleaning
    return parse.number(completion)

if __name__ == "__main__":
    print("a trial")
""",
    "stranger.py": "VALUE = 'stranger'\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the files with one edit, and runs the script afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "pack").mkdir()

    def forget():
        for name in ("cleaning", "deeper", "late", "config", "words", "limits", "pack", "pack.parse"):
            sys.modules.pop(name, None)

    def run(old="", new="", in_notebook=False):
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        forget()
        script = types.ModuleType("script")
        monkeypatch.setitem(sys.modules, "script", script)
        if not in_notebook:
            script.__file__ = str(tmp_path / "train.py")
        exec(compile((tmp_path / "train.py").read_text(), "cell", "exec"), vars(script))
        return script.HELD

    yield run
    forget()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ('"steps": 100', '"steps": 200', []),
        ("steps=20", "steps=40", []),
        ('return "unused"', "return 0", []),
        ("def plain", "# a comment\n\n\ndef plain", []),
        ("'stranger'", "1", []),
        ("BASE = 3", "BASE = 4", ["train.py"]),
        ("* 0.5", "* 0.6", ["train.py"]),
        ("[a-z]", "[a-y]", ["train.py"]),
        ("+ 10", "+ 11", ["train.py"]),
        ("floor=0.25", "floor=0.5", ["train.py"]),
        ("scaled(2)", "scaled(3)", ["train.py"]),
        ("Judge(0.75)", "Judge(0.5)", ["train.py"]),
        ('count("!")', 'count("?")', ["train.py"]),
        ('"yes" in', '"yes" not in', ["train.py"]),
        ('{"short": 7}', '{"short": 8}', ["train.py"]),
        ('"inline"', '"other"', ["train.py"]),
        ("rate = 1e-5", "rate = 1e-4", []),
        ("EPOCHS = 5", "EPOCHS = 6", []),
        ("size * OFFSET", "size + OFFSET", ["train.py"]),
        ("0.125", "0.375", ["train.py"]),
        ("'format': 0.2", "'format': 0.9", ["config.py"]),
        ("SCALE = 6", "SCALE = 7", ["config.py"]),
        ("'sorry'", "'alas'", ["words.py"]),
        ("MOST = 9", "MOST = 8", ["limits.py"]),
        ("cap=40", "cap=50", [WITHOUT_FILE]),
        ("text.strip", "text.lstrip", ["cleaning.py"]),
        ("SPACE = ' '", "SPACE = '_'", ["deeper.py"]),
        ("'late'", "1", ["late.py"]),
        ("return 0", "return 1", ["parse.py"]),
    ],
)
def test_of_a_script_only_what_the_passed_objects_reach_counts(project, old, new, changed):
    before = code_digests(project())
    assert list(edits(before, code_digests(project(old, new)))) == changed


@pytest.mark.parametrize("in_notebook", [False, True])
def test_what_a_reward_does_to_its_own_state_is_no_change(project, in_notebook):
    held = project(in_notebook=in_notebook)
    before = code_digests(held)
    for reward in held[:4]:
        reward("some words", {})
    assert code_digests(held) == before


def test_in_a_notebook_a_constant_counts_by_its_value(project):
    before = code_digests(held := project(in_notebook=True))
    held[0].__globals__["STARTED"] = 0
    assert list(edits(before, code_digests(held))) == [WITHOUT_FILE]


@pytest.mark.parametrize("reference", ["{}/pack/reward.py:score", "pack.reward:score"])
@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("# pays nothing", "", []),
        ("a trial", "another", []),
        ("'stranger'", "1", []),
        ("import json", "import csv", ["reward.py"]),
        ("return 0", "return 1", ["parse.py"]),
        ("SPACE = ' '", "SPACE = '_'", ["deeper.py"]),
    ],
)
def test_a_named_file_counts_whole_with_what_it_imports(project, tmp_path, reference, old, new, changed):
    part = {"name": "custom", "verifier": reference.format(tmp_path)}
    task = Task.parse({"name": "mix", "tasks": {"part": part}})
    project()
    before = code_digests(task)
    project(old, new)
    assert list(edits(before, code_digests(task))) == changed
    assert set(before) == {"reward.py", "pack/__init__.py", "parse.py", "cleaning.py", "deeper.py"}


def test_a_copy_of_the_script_in_another_process_has_the_same_digests(project, tmp_path):
    before = code_digests(project())
    tail = "from etude.runs.user_code import code_digests; print(code_digests(HELD))"
    (tmp_path / "longer.py").write_text(FILES["train.py"] + tail)
    command = [sys.executable, tmp_path / "longer.py"]
    after = eval(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "1"}, cwd=Path.home()))
    assert ("longer.py" in after, edits(before, after)) == (True, {})


def test_built_in_components_and_plain_text_have_no_digest():
    assert code_digests(Task.parse({"name": "gsm8k", "system": "Answer:briefly"})) == {}
