"""MBPP: short Python problems with three asserts each (Austin et al. 2021)."""

from dataclasses import replace
from typing import ClassVar

from etude.core.cells import structured, text_in
from etude.core.records import Problem, Row, Split
from etude.sandbox.programs import Sandbox
from etude.tasks.bases.coding import CodeTask, fenced
from etude.tasks.dataset import Hub
from etude.tasks.problems import Problems
from etude.tasks.prompts import with_context
from etude.tasks.verifiers.code import Tally, run_tests


class Mbpp(CodeTask):
    """Only the asserts name the function. The standard prompt shows them all, so a table of their values passes.

    Training must not pay for that, so its prompts show the first assert and hold back the rest.
    """

    name: str = "mbpp"
    columns: ClassVar[tuple[str, ...]] = ("text", "test_list")
    code_columns: ClassVar[tuple[str, ...]] = ("code", "test_setup_code")

    sandbox: Sandbox = Sandbox(seconds=20)
    """The limits under which answers run. The reference solution of problem 123 needs several seconds."""

    def default_source(self, split: Split) -> Hub:
        return Hub("google-research-datasets/mbpp", "full", split)  # train: ids 601-974; test: ids 11-510

    def check_row(self, row: Row) -> None:
        super().check_row(row)
        tests = structured(row["test_list"])
        if not (isinstance(tests, list | tuple) and tests and all(isinstance(test, str) for test in tests)):
            raise ValueError("'test_list' must be a list of one or more assert statements.")

    def question(self, row: Row) -> str:
        return f"{row['text']}\n\nIt must pass these tests:\n\n{fenced(_tests(row))}"

    def problems(self, split: Split) -> Problems:
        problems = super().problems(split)

        def with_one_assert(index: int) -> Problem:
            problem = problems[index]
            shown = {**problem.row, "test_list": structured(problem.row["test_list"])[:1]}
            prompt = self._ask(self.question(shown), shown)
            return replace(problem, prompt=with_context(prompt, self.system, self._example_turns))

        return replace(problems, build=with_one_assert) if split == "train" else problems

    def solution(self, row: Row) -> str | None:
        return fenced(code) if (code := text_in(row, "code")) else None

    def run(self, code: str, row: Row) -> Tally:
        return run_tests(self.sandbox, code, _tests(row))


def _tests(row: Row) -> str:
    return "\n".join([text_in(row, "test_setup_code"), *structured(row["test_list"])])
