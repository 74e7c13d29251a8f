"""GSM8K: school word problems whose answer is one number (Cobbe et al. 2021)."""

import re
from typing import ClassVar

from etude.core.records import Row, Split, Verdict
from etude.tasks.bases.tagged import TaggedTask, ask_for, tagged
from etude.tasks.dataset import Hub
from etude.tasks.verifiers import numbers

_CALCULATOR_CALL = re.compile(r"<<[^<>]*>>")


class Gsm8k(TaggedTask):
    name: str = "gsm8k"
    columns: ClassVar[tuple[str, ...]] = ("question", "answer")
    instruction: ClassVar[str] = ask_for("only the final number")

    def default_source(self, split: Split) -> Hub:
        return Hub("openai/gsm8k", "main", split)

    def check_row(self, row: Row) -> None:
        numbers.read_gold(str(row["answer"]))

    def question(self, row: Row) -> str:
        return str(row["question"])

    def solution(self, row: Row) -> str:
        reasoning, _, result = str(row["answer"]).rpartition("####")
        return tagged(result.strip(), _CALCULATOR_CALL.sub("", reasoning))

    def assess(self, completion: str, row: Row) -> Verdict:
        return Verdict.of(numbers.is_correct(completion, str(row["answer"]), str(row.get("question", ""))))
