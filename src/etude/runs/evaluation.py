"""An evaluation's folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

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
