"""The base of tasks that ask for Python code and judge it by tests."""

import textwrap
from abc import abstractmethod
from typing import ClassVar

from etude.core.cells import text_in
from etude.core.records import Row, Verdict
from etude.sandbox.programs import Sandbox
from etude.tasks.dataset import DatasetTask
from etude.tasks.verifiers.answers import find_fenced
from etude.tasks.verifiers.code import Tally


class CodeTask(DatasetTask):
    instruction: ClassVar[str] = "End your reply with the complete code in one ```python block."
    partial_metric: ClassVar[str] = "tests_passed"
    format_metric: ClassVar[str] = "answered"
    code_columns: ClassVar[tuple[str, ...]] = ()
    """The columns that hold code, if they are filled."""

    sandbox: Sandbox = Sandbox()
    """The limits under which answers run."""

    @abstractmethod
    def run(self, code: str, row: Row) -> Tally:
        """Runs the row's tests on the answer's code."""

    def check_row(self, row: Row) -> None:
        for column in self.code_columns:
            text_in(row, column)

    def grade(self, completion: str, row: Row) -> Verdict:
        code = find_fenced(completion)
        tally = Tally(0, 1) if code is None else self.run(dedented(code), row)
        metrics = {self.partial_metric: tally.share, self.format_metric: float(code is not None)}
        return Verdict(tally.correct, float(tally.correct), metrics)

    def check(self) -> None:
        super().check()
        self.sandbox.check()


def dedented(code: str) -> str:
    """`code` without a margin that all its lines share. Code at the margin is untouched, blank lines in strings too."""
    return textwrap.dedent(code) if code.lstrip("\r\n").startswith((" ", "\t")) else code


def fenced(code: str) -> str:
    return "```python\n" + code.replace("\r\n", "\n").strip() + "\n```"
