"""An evaluation's folder."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from etude.runs import atomic
from etude.runs.folder import TASK_PACING, UNSET, Folder
from etude.runs.logs import Log

_ATTEMPTS = re.compile(r"attempts/(?:step-(\d+)/)?tokens-(\d+)/(?:blocks-(\d+)/)?([^/.][^/]*)\.jsonl")


@dataclass(frozen=True)
class Cell:
    """What varies within an evaluation. Each cell has its own log, so cells can be added and never mix."""

    step: int | None
    """The checkpoint's step, if the model is a run."""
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
    may_change: ClassVar[tuple[str, ...]] = (
        *("checkpoint", "lengths", "sampling.max_tokens", "block_sizes"),  # each value has cells of its own
        *("sampler_batch", "model.device", "model.share_prompts", "servers", "endpoint.timeout", "endpoint.retries"),
        *(f"tasks.*.{key}" for key in TASK_PACING),
    )

    def attempts(self, cell: Cell) -> Log:
        step = "" if cell.step is None else f"step-{cell.step:06d}"
        blocks = "" if cell.block_size is None else f"blocks-{cell.block_size}"
        return Log(self.path / "attempts" / step / f"tokens-{cell.max_tokens}" / blocks / f"{cell.task}.jsonl")

    def cells(self) -> list[Cell]:
        """The cells that have attempts, whichever command made them."""
        names = sorted(path.relative_to(self.path).as_posix() for path in self.path.glob("attempts/**/*.jsonl"))
        found = (match.groups() for match in map(_ATTEMPTS.fullmatch, names) if match)
        return [
            Cell(int(step) if step else None, int(tokens), task, int(size) if size else None)
            for step, tokens, size, task in found
        ]

    def manifest(self, task: str) -> Log:
        """The attempted problems with their rows. Only an evaluation of the training split has one."""
        return Log(self.path / "problems" / f"{task}.jsonl")

    def remedy(self, changed: Collection[str]) -> str:
        if "steps_at" in changed:
            config = self.config()
            if length := config.get("steps_at"):
                return f"Its passes follow the length. Set steps_at={length}, or choose another --out."
            if steps := config["sampling"].get("steps"):
                return f"It takes {steps} passes at every length. Set sampling.steps={steps}, or choose another --out."
        return super().remedy(changed)

    def _allows(self, key: str, before: Any, now: Any, is_final: bool) -> bool:
        if key == "steps_at" and UNSET in (before, now):  # At that length it makes no difference.
            return all(cell.max_tokens in (before, now) for cell in self.cells())
        return super()._allows(key, before, now, is_final)

    def write_results(self, results: Mapping[str, Any]) -> None:
        atomic.write_text(self.path / "results.json", json.dumps(results, indent=2) + "\n")
