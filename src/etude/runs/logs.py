"""Logs of one JSON object a line."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.errors import EtudeError
from etude.runs import atomic

Record = dict[str, Any]


@dataclass(frozen=True)
class Log:
    path: Path

    def __iter__(self) -> Iterator[Record]:
        """The records, without a last line that a crash or a writer at work has left torn."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield json.loads(line)
                except ValueError:
                    if line.endswith(b"\n"):
                        raise EtudeError(
                            f"{self.path}, line {number}, is not JSON. Mend or delete that line."
                        ) from None

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        with atomic.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(map(_line, records))
            atomic.flush(self.path)

    def write(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Replaces the whole log. A crash leaves the old one."""
        with atomic.replacing(self.path) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(map(_line, records))

    def keep(self, wanted: Callable[[Record], bool] = lambda record: True) -> None:
        """Rewrites the log with only the wanted, whole records."""
        if self.path.exists():
            self.write(record for record in self if wanted(record))


def _line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so such a figure is written as null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    return json.dumps(finite) + "\n"
