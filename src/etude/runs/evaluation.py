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
    block_size: int | None = None
    """One of the evaluation's `block_sizes`. Without it, the schedule decides."""

    def __str__(self) -> str:
        step = "" if self.step is None else f" at step {self.step}"
        blocks = "" if self.block_size is None else f" in blocks of {self.block_size}"
        return f"{self.task}{step}, {self.max_tokens} tokens{blocks}"


class EvaluationFolder(Folder):
    kind: ClassVar[str] = "evaluation"

    def attempts(self, cell: Cell) -> Log:
        step = "" if cell.step is None else f"step-{cell.step:06d}"
        blocks = "" if cell.block_size is None else f"blocks-{cell.block_size}"
        return Log(self.path / "attempts" / step / f"tokens-{cell.max_tokens}" / blocks / f"{cell.task}.jsonl")

    def write_results(self, results: Mapping[str, Any]) -> None:
        atomic.write_text(self.path / "results.json", json.dumps(results, indent=2) + "\n")
