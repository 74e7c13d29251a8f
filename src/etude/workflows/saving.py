"""Saves and restores everything that a run's next step depends on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from etude.core.errors import EtudeError
from etude.core.protocols import Stateful
from etude.learner.optimizer import Optimizer
from etude.models.policy import Policy
from etude.runs import lineage
from etude.runs.checkpoints import OPTIMIZER
from etude.runs.run import RunFolder


@dataclass(frozen=True)
class Saver:
    run: RunFolder
    policy: Policy
    optimizer: Optimizer
    parts: Mapping[str, Stateful]
    keep: int

    def save(self, step: int, best_step: int | None) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        try:
            self.run.checkpoints.save(step, state, self._write_tensors)
        except (OSError, SafetensorError) as error:
            raise EtudeError(
                f"The checkpoint of step {step} could not be written ({error}). Earlier ones are intact: "
                "mend the cause and run the same command again."
            ) from error
        self.run.checkpoints.prune(self.keep, also=[best_step])

    def restore(self, step: int) -> None:
        """Restores all but the weights, since the policy was loaded from that checkpoint."""
        state = self.run.checkpoints.state(step)
        try:
            self.optimizer.load_tensors(load_file(self.run.checkpoints.path(step) / OPTIMIZER))
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        except (OSError, SafetensorError, KeyError) as error:
            raise self.run.checkpoints.damaged(step, error) from error

    def _write_tensors(self, folder: Path) -> None:
        self.policy.save(folder)
        save_file(self.optimizer.tensors(), folder / OPTIMIZER)
        # Named relatively, a base inside the run moves with it.
        if (base := lineage.base_of(folder)) and Path(base).resolve().is_relative_to(start := self.run.start.resolve()):
            lineage.set_base(folder, str("../../start" / Path(base).resolve().relative_to(start)))
