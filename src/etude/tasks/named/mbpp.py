"""MBPP: short Python problems with three asserts each (Austin et al. 2021)."""

from typing import ClassVar

from etude.core.cells import text_in
from etude.core.records import Row, Split
from etude.sandbox.programs import Sandbox
from etude.tasks.bases.coding import CodeTask, fenced
from etude.tasks.dataset import Hub
from etude.tasks.verifiers.code import Tally, run_tests


class Mbpp(CodeTask):
    """Only the asserts name the function, so the prompt shows them, and an answer that hard-codes them passes."""

    name: str = "mbpp"
    columns: ClassVar[tuple[str, ...]] = ("text", "test_list")
    code_columns: ClassVar[tuple[str, ...]] = ("code", "test_setup_code")

    sandbox: Sandbox = Sandbox(seconds=20)
    """The limits under which answers run. The reference solution of problem 123 needs several seconds."""

    def default_source(self, split: Split) -> Hub:
        return Hub("google-research-datasets/mbpp", "full", split)  # train: ids 601-974; test: ids 11-510

    def check_row(self, row: Row) -> None:
        super().check_row(row)
        tests = row["test_list"]
        if not (isinstance(tests, list | tuple) and tests and all(isinstance(test, str) for test in tests)):
            raise ValueError("'test_list' must be a list of one or more assert statements.")

    def question(self, row: Row) -> str:
        return f"{row['text']}\n\nIt must pass these tests:\n\n{fenced(_tests(row))}"

    def solution(self, row: Row) -> str | None:
        return fenced(code) if (code := text_in(row, "code")) else None

    def run(self, code: str, row: Row) -> Tally:
        return run_tests(self.sandbox, code, _tests(row))


def _tests(row: Row) -> str:
    return "\n".join([text_in(row, "test_setup_code"), *row["test_list"]])
