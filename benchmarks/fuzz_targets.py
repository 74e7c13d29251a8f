"""What `fuzz.py` tries: each parser with valid inputs, the words of its grammar, and what must hold of its result.

Files are written to the working folder. Programs and the editor run in the sandbox.
"""

import ast
import asyncio
import csv
import gzip
import io
import json
import math
import operator
import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet

from etude.builders.difficulty import MapSettings, build_map
from etude.config.overrides import override
from etude.config.recipes import parse_overrides, read_recipe
from etude.core.environment import Call, Reply
from etude.core.errors import EtudeError
from etude.core.records import Problem
from etude.curricula.curriculum import Curriculum
from etude.data.rows import read_rows
from etude.data.text import read_text
from etude.envs.swe import patches, repository, rows, tools
from etude.rollout.tool_formats import FORMATS, UNREADABLE, WrittenFormat
from etude.tasks.task import Task
from etude.training.recipe import Recipe
from etude.verifiers import answers, code, puzzles


@dataclass(frozen=True)
class Target:
    read: Callable[[str], object]
    """Parses an input, and asserts what must hold of the result."""
    seeds: Sequence[str]
    words: str = ""
    """Of its grammar, beside those in the seeds. Spaces part them."""
    refusals: tuple[type[Exception], ...] = ()
    lengths: Sequence[int] = (64_000,)
    """Of stretched inputs. Some lie just inside the parser's limits, past which it does no work."""
    effort: float = 1.0


@contextmanager
def targets():
    with editor() as edit:
        yield {**answer_targets(), **tool_targets(), **repair_targets(edit), **file_targets(), **row_targets()}


# Answers. Whatever a policy writes gets a verdict, since a broken one would spare it the failure.

MARKS = r"<answer> </answer> <think> </think> <|im_end|> \boxed{ } ``` or and not **"
LATEX = (
    MARKS + r" \frac \frac{ \sqrt{ \text{ \left( \right) \pm \mp \cup \infty \le \{ \} \\ \, \% \circ \pi \color{red}"
    r" \begin{pmatrix} \end{pmatrix} \overline{3} \approx \mid ( ) [ ] ^ _ & : ; = < > ! | $ e9 ,000 cm x"
)
MATHS = {
    r"\frac{1}{2}": r"So $\boxed{0.5}$.",
    r"11\sqrt2": r"<answer>x = \sqrt{242} \text{ cm}</answer>",
    "(3,4]": r"\boxed{\{x \mid 3 < x \le 4\}}",
    r"1+\sqrt{5}, 1-\sqrt{5}": r"\boxed{1 \pm \sqrt{5}}",
    r"\begin{pmatrix}2&4\\6&8\end{pmatrix}": r"\boxed{2\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}}",
    "y = 2x + 3": r"\boxed{2x - y = -3}",
    "52_8": r"\boxed{52_{8}}",
}
KNIGHTS = {"quiz": "Who?", "names": ["Ann", "Bo"], "solution": [True, False], "cot_repeat_steps": ["Try Ann."]}
MBPP = {"text": "One.", "test_list": ["assert f() == 1"], "test_setup_code": "", "code": "def f(): return 1"}
PROGRAM = "Here:\n  ```python\n  def f():\n      return 1\n  ```\n"


def guru(source, gold):
    prompt = [{"role": "user", "content": "Well?"}]
    return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": gold}}


def judged(task, row, seeds, words=MARKS, lengths=(9_000, 64_000), effort=1.0):
    task, problem = Task.parse(task), Problem("", "", "", row)
    assert all(task.verify(problem, seed).correct for seed in seeds), seeds

    def read(completion):
        verdict = task.verify(problem, completion)
        assert verdict.error is None
        assert all(0 <= value < math.inf for value in (verdict.score, *verdict.metrics.values()))

    return Target(read, seeds, words, lengths=lengths, effort=effort)


def find_answer(text):
    answers.find_fenced(text)
    assert all(answer == answer.strip() != "" for answer in answers.find_answers(text))
    assert answers.find_answer(f"{text}</think><answer>7</answer>") == "7"


def compare_maths(completion, task=Task.parse("math")):  # noqa: B008
    for gold in MATHS:
        task.grade(completion, {"answer": gold})


def exact_value(node):
    signs = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
    if isinstance(node, ast.BinOp):
        return signs[type(node.op)](exact_value(node.left), exact_value(node.right))
    return Fraction(node.value)


def evaluate_like_python(text):
    tokens = re.findall(r"[1-9][0-9]{0,8}|[-+*/()]", text)
    try:
        expected = exact_value(ast.parse(" ".join(tokens[: puzzles.MAX_TOKENS + 1]), mode="eval").body)
    except (SyntaxError, AttributeError, KeyError, ZeroDivisionError, MemoryError):
        expected = None
    assert puzzles.evaluate(tokens) == (expected if len(tokens) <= puzzles.MAX_TOKENS else None)


def answer_targets():
    numbers = [r"<answer>She has $1,450,000.00 left</answer>", r"\boxed{1.45 \text{ million}}", r"\boxed{14.5e5}"]
    choices = ["The answer is (B) Paris, because it is.", "<answer>**B**, not A</answer>", r"\boxed{\text{B}}"]
    roles = ["<answer>Ann is a knight, not a knave.\nBo is a knave</answer>", r"\boxed{Knights: Ann. Knaves: Bo}"]
    sums = ["<answer>(6 + 4) * 3 = 30</answer>", r"\boxed{3 \times \left[4 + 6\right]}"]
    table = {"header": ["House", "Name"], "rows": [["1", "Ann"]]}
    data = partial(judged, "guru", words=MARKS + " ( ) [ ] { , : - + 1j 0x 'a' f' None", effort=0.5)
    in_words = [f"{seed} <answer>east</answer>" for seed in MATHS.values()]
    return {
        "answer.finding": Target(find_answer, [*numbers, PROGRAM, r"<think>a</think> \boxed{6} or \boxed{7}"], MARKS),
        "answer.number": judged("gsm8k", {"answer": "1450000"}, numbers, LATEX),
        # A gold in words needs no worker, so all that is timed is in this process.
        "answer.maths_forms": Target(
            judged("math", {"answer": "east"}, in_words).read, [*MATHS.values()], LATEX, lengths=(1_900, 9_000)
        ),
        "answer.maths_values": Target(compare_maths, [*MATHS.values()], LATEX, lengths=(), effort=0.1),
        "answer.choice": judged("mmlu", {"choices": ["Rome", "Paris"], "answer": 1}, choices),
        "answer.exact": judged(
            {"name": "custom", "verifier": "exact"}, {"answer": "né"}, ["<answer>né</answer>", "né"]
        ),
        "answer.knights": judged("knights_and_knaves", KNIGHTS, roles),
        "answer.sudoku": judged("sudoku", {"Puzzle": "1234341221434300"}, [r"\boxed{1234 3412 2143 4321}"], effort=0.5),
        "answer.countdown": judged("countdown", {"nums": [3, 4, 6], "target": 30}, sums, LATEX),
        "answer.expression": Target(evaluate_like_python, ["(6 + 4) * 3 - 8 / (2 - 1)"], lengths=(190, 9_000)),
        "answer.last_number": judged("arithmetic", {"answer": "-1.5"}, ["3 - 4.5 = -1.5"], effort=0.25),
        "answer.grid": data(guru("simulation__barc", [[1, 2], [3, 4]]), ["<answer>[[1, 2], [3, 4]]</answer>"]),
        "answer.order": data(guru("logic__ordering_puzzle", ["a", "1"]), ["<answer>['a', 1]</answer>"]),
        "answer.zebra": data(guru("logic__zebra_puzzle", table), [f"```json\n{json.dumps(table)}\n```"]),
        "answer.prediction": data(guru("simulation__codeio", '"output": [1]'), ['<answer>{"output": [1]}</answer>']),
        "answer.table": judged("guru", guru("table", "12.5%|oslo"), [r"\boxed{Oslo | 12.5\%}"], LATEX, effort=0.25),
        "answer.science": judged("guru", guru("stem_web", "it melts"), [r"\boxed{\text{It melts}}"], LATEX, effort=0.5),
        "answer.output": Target(lambda text: code.same_output(text, "1 2.5 yes"), ["1.0 2.5e0 yes"], effort=0.25),
        "answer.program": judged("mbpp", MBPP, [PROGRAM], effort=0.05),
    }


# Tool calls, and repairs.

EDITS = [
    {"command": "view", "path": "/testbed/f.py", "view_range": [1, -1]},
    {"command": "create", "path": "/testbed/a/b.py", "file_text": "x = '1'\n"},
    {"command": "str_replace", "path": "/testbed/f.py", "old_str": "return", "new_str": "yield"},
    {"command": "insert", "path": "/testbed/f.py", "insert_line": 1, "new_str": " pass"},
]
SPELT = {
    "glm": ["</think><tool_call>execute_bash\n<arg_key>command</arg_key>\n<arg_value>ls</arg_value>\n</tool_call>"],
    "llama": ['<|python_tag|>{"name": "execute_bash", "parameters": {"command": "ls"}}'],
    "mistral": [
        '[TOOL_CALLS]execute_bash[ARGS]{"command": "ls"}',
        '[TOOL_CALLS] [{"name": "finish", "arguments": {}}]',
    ],
    "harmony": ['<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.finish<|message|>{"a": "b"}'],
}
"""Calls in the formats that only a chat template writes."""
PATCH = """diff --git a/src/a.py b/src/a.py
index 1a..2b 100644
--- a/src/a.py
+++ b/src/a.py
@@ -1,2 +1,2 @@
 x
-y
+z
\\ No newline at end of file
diff --git "a/n\\303\\251.py" "b/n\\303\\251.py"
new file mode 100755
@@ -0,0 +1 @@
+a
"""
REPORT = "== short test summary info ==\n\x1b[32mPASSED\x1b[0m t.py::A::b[1 - 2]\nFAILED t.py::c - assert 1\r\n"


def read_calls(format, text):
    reply = format.read(text)
    pickle.dumps(reply)  # as it passes between processes
    json.dumps([call.arguments for call in reply.calls], allow_nan=False)  # as it is stored
    if isinstance(format, WrittenFormat) and (known := [call for call in reply.calls if call != UNREADABLE]):
        assert text.startswith(reply.text)
        assert [call.name for call in format.read(format.write(Reply("", known))).calls] == [c.name for c in known]


def tool_targets():
    calls = [Call("execute_bash", {"command": "ls -l"}), *(Call("str_replace_editor", edit) for edit in EDITS)]
    replies = [Reply("<think>Hm.</think> So:", calls[:2]), *(Reply("", [call]) for call in calls)]
    formats = {name: kind([tools.tool(name) for name in tools.ARGUMENTS]) for name, kind in FORMATS.items()}
    return {
        f"calls.{name}": Target(partial(read_calls, format), SPELT.get(name) or list(map(format.write, replies)))
        for name, format in formats.items()
    }


@contextmanager
def editor():
    """Gives the editor some arguments in a real sandbox. Undoing an edit must restore the file."""
    task = Task.parse("bugs")
    row = {"source": "def f(a, b):\n return a + b"}
    environment = task.environment(Problem("", "", "", row))

    async def edit(arguments):
        observation = await environment.call(Call("str_replace_editor", arguments))
        observation.text.encode()
        if not observation.failed and arguments["command"] != "view":
            undo = {"command": "undo_edit", "path": arguments["path"]}
            assert not (await environment.call(Call("str_replace_editor", undo))).failed
            assert (await environment.session.run("cat f.py")).output == row["source"] + "\n"

    def read(text):
        for call in FORMATS["hermes"](environment.tools).read(text).calls:
            runner.run(edit(call.arguments))

    with asyncio.Runner() as runner:
        runner.run(environment.__aenter__())
        try:
            yield read
        finally:
            runner.run(environment.__aexit__())


def rewrite_patch(text):
    try:
        changes = patches.read_patch(text)
    except ValueError:
        return
    patches.admitted(changes, {"src"}, [])
    written = patches.write_patch(changes)
    written.encode(errors="surrogateescape")  # as the sandbox is sent it
    assert patches.read_patch(written) == changes
    assert not any(change.path.startswith("/") or ".." in change.path.split("/") for change in changes)


def read_report(text):
    found = {outcome.test: outcome.status for outcome in repository.read_summary(text)}
    assert set(found.values()) <= set(repository.STATUSES)
    assert not repository.matches(text, {**found, "t.py::never_run": "PASSED"})


def repair_targets(edit):
    edits = [f"<tool_call>{json.dumps({'name': 'edit', 'arguments': arguments})}" for arguments in EDITS]
    return {
        "repair.editor": Target(edit, edits, r"\n \r\n \\ $( %s '", effort=0.25),
        "repair.patch": Target(rewrite_patch, [PATCH], r"../ b/ \x 120000 deleted", lengths=(9_000, 64_000)),
        "repair.report": Target(read_report, [REPORT]),
    }


# Users' files. Each is read, or refused with an `EtudeError`.

CSV = 'Title\nprompt,answer\n"Say ""né"", twice",007\n"two\nlines",1\n'
ROW = {"prompt": [{"role": "user", "content": "Half of 7?"}], "answer": 3.5, "extra_info": {"index": 0}}
RECIPE = """extends = "quickstart"
steps = 3
model = { name = "some/model", lora.rank = 4 }
objective.name = "dapo"
curriculum = { name = "buckets", map = "rows.jsonl", refill = true }
[task]
name = "custom"
train = "rows.jsonl"
template = '''{question} in \\boxed{}'''
examples = [{ question = "1 + 1?", solution = "2" }]
"""
OVERRIDES = [
    "steps=3\foptimizer.lr=1e-5",
    'task={name="mix", tasks=["sudoku"]}',
    'task=custom\ftask.train="rows.jsonl"',
]
COUNTS = [
    {"dataset": ["a"], "generator_model": "m", "pass_count": 1, "num_samples": 4, "pass_rate": "1/4", "more": [1]},
    {"dataset": "a", "attempt_scores": "[1, 0.5, True]", "extra_info": {"index": 7}},
]
DIFFICULTY = {"posterior_mean": 0.5, "expected_quantile": 0.5, "bucket_index": 1, "bucket_count": 2}

file_target = partial(Target, refusals=(EtudeError,), effort=0.5)


def saved(name, content):
    (path := Path(name)).write_bytes(content if isinstance(content, bytes) else content.encode(errors="surrogatepass"))
    return path


def rewrite_csv(text):
    found = [row for _, row in read_rows(saved("a.csv", text), ("prompt", "answer"))]
    if found and list(found[0]) == ["prompt", "answer"]:
        kept = [row for row in found if list(row.values()) != list(row)]
        csv.writer(buffer := io.StringIO()).writerows([found[0], *(row.values() for row in kept)])
        assert [row for _, row in read_rows(saved("b.csv", buffer.getvalue()), found[0])] == kept


def read_json(text):
    found = [row for _, row in read_rows(saved("a.jsonl", text))]
    pickle.dumps(found)
    assert json.dumps([row for _, row in read_rows(saved("b.json", json.dumps(found)))]) == json.dumps(found)


def read_bytes(name, text):
    """Each character stands for a byte."""
    list(read_rows(saved(name, text.encode("latin-1", errors="ignore"))))


def encodings_agree(text):
    valid = "a" + re.sub("[\0\ud800-\udfff]", "", text)
    readings = {read_text(saved("a.txt", valid.encode(own))) for own in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")}
    assert readings == {valid.replace("\r\n", "\n").replace("\r", "\n")}


def resolve(table):
    recipe = Recipe.resolve(table)
    recipe.task.check()
    recipe.curriculum.check()


def apply_overrides(text):
    resolve(override({"model": "some/model", "task": "arithmetic"}, parse_overrides(text.split("\f"))))


def draw_by_map(text):
    problems = [Problem(f"p{index}", "a", "", {}) for index in range(2)]
    for name in ("posterior", "buckets"):
        selector = Curriculum.parse({"name": name, "map": saved("map.jsonl", text)}).build(problems, 0)
        assert set(selector.draw(4, 0)) <= {0, 1}
        json.dumps([selector.state_dict(), selector.metrics()], allow_nan=False)


def make_map(text):
    build_map(str(saved("counts.jsonl", text)), Path("maps"), MapSettings(strict=True, rank="grid"), quiet=True)


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def file_targets():
    saved("rows.jsonl", lines(ROW))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW]), parquet := io.BytesIO(), compression=None)
    binary = {
        "a.parquet": [parquet.getvalue()],
        "a.jsonl.gz": [gzip.compress(lines(ROW).encode(), level, mtime=0) for level in (0, 9)],
        "a.tsv": [CSV[6:].replace(",", "\t").encode(encoding) for encoding in ("utf-16", "utf-32-le", "utf-8")],
    }
    entries = lines(*({"problem": f"p{index}", "num_samples": 8, "difficulty": DIFFICULTY} for index in range(2)))
    return {
        "file.csv": file_target(rewrite_csv, [CSV, "sep=;\nPrompt; answer\na; 1\n"]),
        "file.json": file_target(read_json, [lines(ROW, ROW), json.dumps([ROW, ROW], indent=1)]),
        "file.text": file_target(encodings_agree, [CSV], effort=0.1),
        **{
            f"file{name[1:]}": file_target(partial(read_bytes, name), [seed.decode("latin-1") for seed in seeds])
            for name, seeds in binary.items()
        },
        "file.recipe": file_target(lambda text: resolve(read_recipe(saved("a.toml", text))), [RECIPE], "a. [a] \na§=1"),
        "file.overrides": file_target(apply_overrides, OVERRIDES, "a. {a. \f"),
        "file.map": file_target(draw_by_map, [entries]),
        "file.counts": file_target(make_map, [lines(row) for row in COUNTS], effort=0.25),
    }


def load_and_grade(task, text):
    """A row is refused as it loads, or else it can be asked, shown and graded."""
    task = Task.parse({**task, "train": str(saved("task.jsonl", text))})
    for problem in task.problems("train"):
        task.transcript(problem)
        if task.name != "bugs":  # which would open a sandbox for each
            task.verify(problem, "No answer.")


def compact_twice(text):
    for row in Task.parse({"name": "r2e_gym", "train": str(saved("task.jsonl", text))}).rows("train"):
        assert rows.compact(row) == row


def look(at: int):
    """Looks."""


def row_targets():
    call = Reply("", [Call("look", {"at": 1})]).message()
    episode = [call, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "7"}]
    tasks = {
        "custom": [
            ROW,
            {"prompt": json.dumps(ROW["prompt"]), "answer": "7", "solution": "It is 7."},
            {**ROW, "prompt": str(ROW["prompt"])},
        ],
        "agent": [{**ROW, "transcript": episode}, {**ROW, "transcript": json.dumps(episode)}],
        "gsm8k": [{"question": "Sum?", "answer": "<<3+4=7>>7\n#### 7"}],
        "math": [{"problem": "Sum?", "solution": r"So \boxed{7}.", "answer": "7"}],
        "countdown": [
            {"nums": [3, 4], "target": 7, "expression": "3 + 4", "steps": ["7"]},
            {"input": "3,4", "output": 7},
        ],
        "sudoku": [{"Puzzle": "1234341221434300", "Solution": 1234341221434321}],
        "knights_and_knaves": [KNIGHTS],
        "mbpp": [MBPP],
        "humaneval": [{"prompt": "def f():\n", "test": "assert 1", "entry_point": "f", "canonical_solution": " pass"}],
        "kodcode": [{"question": "One.", "test": "assert f()", "solution": "f = int", "test_info": []}],
        "arc_e": [{"question": "Which?", "choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": "B"}],
        "hellaswag": [{"ctx": "[step] He", "endings": ["sits", "runs"], "label": "1"}],
        "bugs": [{"issue": "Add.", "source": "f = min", "right": "+", "wrong": "-"}],
        "block_r1": [{"br1_domain": "knights_and_knaves", "prompt": "Who?", "answer": "(1) Ann is a knight"}],
        "guru": [guru("simulation__codeio", '"input": 1'), guru("codegen", '{"inputs": ["1"], "outputs": ["1"]}')],
    }
    settings = {"agent": {"tools": [look]}}
    repair = {"instance_id": "a-1", "repo": "a", "base_commit": "1", "problem_statement": "Broken.", "patch": PATCH}
    return {
        f"rows.{name}": file_target(
            partial(load_and_grade, {"name": name, **settings.get(name, {})}), list(map(lines, seeds)), effort=0.25
        )
        for name, seeds in tasks.items()
    } | {"rows.r2e_gym": file_target(compact_twice, [lines(repair | {"expected_output_json": '{"t": "PASSED"}'})])}
