"""An environment of your own, with state, a reward for each turn and a verdict of its own. It needs no tools.

etude eval MODEL task.name=agent task.world=examples/own_environment.py:Guessing \\
    task.test=examples/own_environment.jsonl
"""

import re

from etude import Environment, Limits, Observation, Row, Tokens, Verdict


class Guessing(Environment):
    limits = Limits(turns=4)

    def __init__(self, row: Row) -> None:
        self.secret = int(row["secret"])
        self.is_found = False

    async def respond(self, text: str) -> Observation:
        numbers = re.findall(r"\d{1,9}", text)
        if not numbers:
            return Observation("Answer with a number.", failed=True, reward=-0.1)
        guess = int(numbers[-1])
        self.is_found = guess == self.secret
        return Observation("Higher." if guess < self.secret else "Lower.", ends=self.is_found)

    async def grade(self, text: str, tokens: Tokens) -> Verdict:
        return Verdict.of(self.is_found)
