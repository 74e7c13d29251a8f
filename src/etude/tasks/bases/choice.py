"""The base of multiple-choice tasks."""

import string
from abc import abstractmethod
from typing import Any, ClassVar

from etude.core.cells import structured
from etude.core.records import Row, Verdict
from etude.tasks.bases.tagged import TaggedTask, ask_for, tagged
from etude.tasks.verifiers.choices import find_choice


class ChoiceTask(TaggedTask):
    instruction: ClassVar[str] = ask_for("only the label of the best option")

    def stem(self, row: Row) -> str:
        """The question without its options."""
        return str(row["question"])

    @abstractmethod
    def options(self, row: Row) -> dict[str, str]:
        """Each label and its text, in the order shown."""

    @abstractmethod
    def key(self, row: Row) -> str:
        """The right option's label."""

    def check_row(self, row: Row) -> None:
        if (key := self.key(row)) not in (options := self.options(row)):
            raise ValueError(f"the answer {key[:80]!r} is not one of the labels {', '.join(options)}.")

    def question(self, row: Row) -> str:
        return with_options(self.stem(row), self.options(row))

    def solution(self, row: Row) -> str:
        return tagged(self.key(row))

    def assess(self, completion: str, row: Row) -> Verdict:
        self.check_row(row)
        return Verdict.of(find_choice(completion, self.options(row)) == self.key(row))


def with_options(stem: str, options: dict[str, str]) -> str:
    return "\n".join([stem, "", *(f"{label}. {text}" for label, text in options.items())])


def lettered(texts: Any) -> dict[str, str]:
    texts = structured(texts)
    if not (isinstance(texts, list | tuple) and 2 <= len(texts) <= len(string.ascii_uppercase)):
        raise ValueError(f"the options must be a list of 2 to 26 texts, not {texts!r:.80}.")
    return dict(zip(string.ascii_uppercase, map(str, texts), strict=False))


def letter_at(index: Any) -> str:
    """The letter of an option's place, counted from 0. Anything else is taken to be a label already."""
    text = str(index).strip()
    return string.ascii_uppercase[int(text)] if text.isdecimal() and int(text) < 26 else text
