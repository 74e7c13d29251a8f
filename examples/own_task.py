"""A task of your own, which makes its rows and judges answers to them:

etude train quickstart task.name=examples/own_task.py:Backwards task.length=4
"""

import itertools
from collections.abc import Iterator

from etude import DatasetTask, Row, Split, Verdict


class Backwards(DatasetTask):
    length: int = 3
    """Letters in a word."""

    def default_source(self, split: Split) -> Iterator[Row]:
        for number, letters in enumerate(itertools.product("aenst", repeat=self.length)):
            if (number % 7 == 0) == (split == "test"):
                yield {"word": "".join(letters)}

    def question(self, row: Row) -> str:
        return f"Spell {row['word']} backwards."

    def solution(self, row: Row) -> str:
        return row["word"][::-1]

    def grade(self, completion: str, row: Row) -> Verdict:
        return Verdict.of(completion.rstrip(". ").split()[-1:] == [self.solution(row)])
