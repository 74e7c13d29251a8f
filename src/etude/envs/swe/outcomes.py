"""R2E-Gym's reward: every test must end as it does with the true fix, even one that fails there too."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_HEADING = "short test summary info"
_COLOUR = re.compile(r"\x1b\[[\d;]*m|\r")
STATUSES = ("PASSED", "FAILED", "ERROR")


class Outcome(NamedTuple):
    status: str
    test: str
    """pytest's node id."""
    message: str


def read_summary(log: str) -> Iterator[Outcome]:
    """Unlike R2E-Gym's parser, this takes the status from the start of the line, and never from a failure's message."""
    for line in _COLOUR.sub("", log).partition(_HEADING)[2].split("\n"):
        status, _, rest = line.lstrip().partition(" ")
        if status in STATUSES:
            test, _, message = rest.partition(" - ")
            yield Outcome(status, test.rstrip(), message.rstrip())


def matches(log: str, expected: Mapping[str, str]) -> bool:
    """R2E-Gym names a test without its file, and `etude swe build` by its node id, which tells namesakes apart.

    A file that cannot be imported has an empty name. R2E-Gym skips that, and so can pay for a syntax error.
    """
    wanted = {_COLOUR.sub("", name).partition(" - ")[0]: status for name, status in expected.items()}
    has_files = any("::" in name for name in wanted)
    found = {test if has_files else ".".join(test.split("::")[1:]): status for status, test, _ in read_summary(log)}
    return bool(found) and found == wanted
