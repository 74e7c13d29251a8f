"""The base of tasks that ask for a `<reasoning>` block and then an `<answer>` block."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from etude.core.records import Row, Verdict
from etude.tasks.dataset import DatasetTask
from etude.tasks.verifiers.answers import answer_block


def ask_for(answer: str) -> str:
    return f"Work it out between <reasoning> and </reasoning>. Then give {answer} between <answer> and </answer>."


def tagged(answer: str, reasoning: str = "") -> str:
    """A completion in the format that `ask_for` describes."""
    block = f"<answer>\n{answer}\n</answer>"
    return f"<reasoning>\n{reasoning.strip()}\n</reasoning>\n{block}" if reasoning else block


class TaggedTask(DatasetTask):
    format_metric: ClassVar[str] = "answered"

    @abstractmethod
    def assess(self, completion: str, row: Row) -> Verdict:
        """`grade`, before the format is looked at. A box with no block can be correct, but earns no format reward."""

    def grade(self, completion: str, row: Row) -> Verdict:
        verdict = self.assess(completion, row)
        has_block = bool((answer_block(completion) or "").strip())
        return replace(verdict, metrics={**verdict.metrics, self.format_metric: float(has_block)})
