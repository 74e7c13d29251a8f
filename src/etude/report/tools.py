"""Each tool's calls and failures in a step or an evaluation, and which tools mostly fail."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from etude.core.wording import counted
from etude.runs.logs import Record

FEWEST_FAILURES = 3
"""Fewer are a model's ordinary slips."""

_COUNTS = ("calls", "failures", "errors")
_KEY = re.compile(r"tools/(?P<name>.+)/(?P<figure>calls|failures|errors|commonest_error)")


class ToolTally:
    def __init__(self) -> None:
        self.counts = defaultdict[str, Counter[str]](Counter)
        self._causes = defaultdict[str, Counter[str]](Counter)

    @classmethod
    def of(cls, records: Iterable[Record]) -> "ToolTally":
        """The sum of the `figures` that are among these."""
        tally = cls()
        for record in records:
            for key, value in record.items():
                if found := _KEY.fullmatch(key):
                    tally.add({found["name"]: {found["figure"]: value}})
        return tally

    def add(self, tools: Mapping[str, Record]) -> None:
        """Takes an attempt's `tools`."""
        for name, use in tools.items():
            self.counts[name].update({key: use.get(key, 0) for key in _COUNTS})
            if "commonest_error" in use:
                self._causes[name][use["commonest_error"]] += 1

    def figures(self) -> Record:
        figures: Record = {f"tools/{name}/{key}": own[key] for name, own in sorted(self.counts.items()) for key in own}
        return figures | {f"tools/{name}/commonest_error": self._cause(name) for name in self._causes}

    def failing(self) -> Iterator[str]:
        """A few sentences on each tool that raised in most of its calls, or failed in all."""
        for name, own in sorted(self.counts.items()):
            calls = counted(own["calls"], "call")
            if own["errors"] >= FEWEST_FAILURES and own["errors"] > own["calls"] / 2:
                cause = f" The commonest error: {self._cause(name)}" if name in self._causes else ""
                yield f"The tool {name} raised in {own['errors']} of {calls}. Mend it, or its description.{cause}"
            elif own["failures"] == own["calls"] >= FEWEST_FAILURES:
                yield f"The tool {name} failed in all {calls}. The transcripts show what the model was told."

    def suspects(self) -> list[str]:
        """The tools that raised at all, or failed in most calls."""
        return sorted(name for name, own in self.counts.items() if own["errors"] or own["failures"] > own["calls"] / 2)

    def _cause(self, name: str) -> str:
        return self._causes[name].most_common(1)[0][0]
