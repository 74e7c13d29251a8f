"""HumanEval: Python functions to write from their docstrings (Chen et al. 2021). It has no training rows."""

import re
import textwrap
from typing import ClassVar

from etude.core.cells import text_in
from etude.core.records import Row, Split
from etude.tasks.bases.coding import CodeTask, fenced
from etude.tasks.dataset import Hub
from etude.tasks.verifiers.code import Tally, run_tests


class HumanEval(CodeTask):
    """An answer is the whole function, or only its body. The prompt never shows the tests."""

    name: str = "humaneval"
    columns: ClassVar[tuple[str, ...]] = ("prompt", "test", "entry_point")
    code_columns: ClassVar[tuple[str, ...]] = ("prompt", "test", "entry_point", "canonical_solution")

    def default_source(self, split: Split) -> Hub | None:
        return Hub("openai/openai_humaneval", split="test") if split == "test" else None

    def check_row(self, row: Row) -> None:
        super().check_row(row)
        if not row["entry_point"].isidentifier():
            raise ValueError("'entry_point' must be the name of the function to test.")

    def question(self, row: Row) -> str:
        return f"Write the function `{row['entry_point']}` as its docstring describes.\n\n{fenced(row['prompt'])}"

    def solution(self, row: Row) -> str | None:
        return fenced(row["prompt"] + body) if (body := text_in(row, "canonical_solution")) else None

    def run(self, code: str, row: Row) -> Tally:
        name = row["entry_point"]
        if not re.search(
            rf"^(def[ \t]+{name}\b|class[ \t]+{name}\b|{name}[ \t]*=|from .* {name}\b)", code, re.MULTILINE
        ):
            code = f"{row['prompt']}\n{_as_body(code, row['prompt'])}"
        return run_tests(self.sandbox, code, f"{row['test']}\ncheck({name})", prelude=row["prompt"])


def _as_body(code: str, stub: str) -> str:
    """`code`, indented like the last line of `stub` unless it already is."""
    if code.lstrip("\r\n").startswith((" ", "\t")):
        return code
    last = stub.rstrip().rpartition("\n")[2]
    return textwrap.indent(code, last.removesuffix(last.lstrip()) or "    ")
