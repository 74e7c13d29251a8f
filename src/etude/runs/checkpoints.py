"""A run's checkpoints. Each is a model folder, with the optimiser's and the loop's state beside the weights."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.errors import EtudeError
from etude.data.paths import follow_move
from etude.runs import atomic

STATE = "state.json"
OPTIMIZER = "optimizer"
FIRST_UNDER_WAY = ".first-under-way"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def state(self, step: int) -> dict[str, Any]:
        try:
            state: dict[str, Any] = json.loads((self.path(step) / STATE).read_bytes())
        except (OSError, ValueError) as error:
            raise self.damaged(step, error) from error
        return state

    def choose(self, choice: str | int) -> int:
        """The step that `latest`, `best` or a number stands for."""
        steps = self.steps()
        if not steps:
            raise EtudeError(f"The run {self.folder.parent} has no checkpoint yet.")
        if choice == "latest":
            return steps[-1]
        if choice == "best":
            if (best := self.state(steps[-1])["progress"]["best_step"]) is None:
                raise EtudeError(f"The run {self.folder.parent} was never evaluated, so it has no best checkpoint.")
            choice = best
        if not str(choice).isdecimal() or int(choice) not in steps:
            kept = ", ".join(map(str, steps))
            raise EtudeError(f"The run {self.folder.parent} has no checkpoint '{choice}'. Use latest, best, or {kept}.")
        return int(choice)

    def announce(self, step: int) -> bool:
        """Call before training goes on while `step` is written. Returns whether its tensors are saved already."""
        if not self.steps():
            with atomic.writing(self.folder):
                self.folder.mkdir(exist_ok=True)
                (self.folder / FIRST_UNDER_WAY).touch()
        return self.path(step).exists()

    @property
    def awaits_first(self) -> bool:
        """Whether the first checkpoint was begun and never finished, so that logs can be ahead with none lost."""
        return (self.folder / FIRST_UNDER_WAY).exists()

    @contextmanager
    def writing(self, step: int, state: dict[str, Any]) -> Iterator[Path | None]:
        """The folder to put the tensors in, which becomes the checkpoint at the end. None if they are saved already."""
        if self.path(step).exists():  # an evaluation or a draw has happened since
            atomic.write_text(self.path(step) / STATE, json.dumps(self.state(step) | state))
            yield None
            return
        with atomic.replacing(self.path(step)) as draft:
            draft.mkdir()
            yield draft
            files = sorted(file for file in draft.rglob("*") if file.is_file())
            sizes = {file.relative_to(draft).as_posix(): file.stat().st_size for file in files}
            (draft / STATE).write_text(json.dumps({"sizes": sizes} | state))
        (self.folder / FIRST_UNDER_WAY).unlink(missing_ok=True)

    def check(self, step: int) -> None:
        """Refuses a checkpoint that an interrupted copy has cut short. Half a chat template, say, might still load."""
        for name, size in self.state(step).get("sizes", {}).items():
            file = self.path(step) / name
            if (found := file.stat().st_size if file.is_file() else 0) < size:
                raise self.damaged(step, f"{name} has {found} of its {size} bytes")

    def prune(self, newest: int, also: Iterable[int | None]) -> None:
        for step in set(self.steps()[:-newest]).difference(also):
            atomic.remove(self.path(step))

    def damaged(self, step: int, cause: object) -> EtudeError:
        earlier = [kept for kept in self.steps() if kept < step]
        otherwise = (
            f"move it out of the run to go on from step {earlier[-1]}"
            if earlier
            else "choose another --out, since the run keeps no earlier one"
        )
        return EtudeError(f"The checkpoint {self.path(step)} is damaged ({cause}). Restore it, or {otherwise}.")


# A run copies in a starting model that belongs to another run, which may prune or lose it.

ADAPTER_CONFIG = "adapter_config.json"


def is_checkpoint(model: str) -> bool:
    return bool(model) and Path(model, STATE).is_file() and Path(model, OPTIMIZER).is_dir()


def copy_model(source: Path, target: Path) -> None:
    """Copies a checkpoint's model, with any base that it names relatively. Weights are linked where that works."""
    target.mkdir()
    for file in source.iterdir():
        if file.is_file() and file.name != STATE:
            (_link if file.suffix == ".safetensors" else shutil.copyfile)(file, target / file.name)
    if (base := base_of(source)) and base.startswith("."):
        copy_model(source / base, target / "base")
        set_base(target, "./base")
    elif base:
        set_base(target, base)


def base_of(model: Path) -> str | None:
    """An adapter's base model, at its new path if it has moved with the adapter's run. None for any other model."""
    if not (config := model / ADAPTER_CONFIG).is_file():
        return None
    base: str | None = json.loads(config.read_bytes())["base_model_name_or_path"]
    return base and follow_move(base, model)


def set_base(adapter: Path, base: str) -> None:
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": base}, indent=2))


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
