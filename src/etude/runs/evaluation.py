"""An evaluation's folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from etude.core.errors import EtudeError
from etude.runs import atomic
from etude.runs.folder import Folder
from etude.runs.logs import Log


@dataclass(frozen=True)
class Cell:
    """What varies within an evaluation. Each cell has its own log, so cells can be added and never mix."""

    step: int | None
    """Of a run's checkpoint."""
    max_tokens: int
    task: str

    def __str__(self) -> str:
        return self.task + ("" if self.step is None else f" at step {self.step}") + f", {self.max_tokens} tokens"


class EvaluationFolder(Folder):
    kind: ClassVar[str] = "evaluation"

    def attempts(self, cell: Cell) -> Log:
        step = "" if cell.step is None else f"step-{cell.step:06d}"
        return Log(self.path / "attempts" / step / f"tokens-{cell.max_tokens}" / f"{cell.task}.jsonl")

    def write_results(self, results: Mapping[str, Any]) -> None:
        atomic.write_text(self.path / "results.json", json.dumps(results, indent=2) + "\n")

    def check_data(self, fingerprints: Mapping[str, str]) -> None:
        """Each key says what it is the fingerprint of. A new key, such as a later checkpoint's, is no change."""
        stored = self._fingerprints()
        if changed := [name for name, value in fingerprints.items() if stored.get(name, value) != value]:
            raise EtudeError(f"Since {self.path} was begun, {' and '.join(changed)} changed. {self._remedy()}")

    def mark(self, fingerprints: Mapping[str, str]) -> None:
        super().mark({**self._fingerprints(), **fingerprints})

    def _fingerprints(self) -> Mapping[str, str]:
        return dict(self._read_marker()["data"]) if self.has_begun else {}
