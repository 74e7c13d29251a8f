"""Saves and restores everything that a run's next step depends on."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from etude.core.distributed import ProcessGroup
from etude.core.protocols import Stateful
from etude.learner.optimizer import Optimizer, Reference
from etude.learner.storage import load_tensors, save_tensors
from etude.models.hardware import enter_device
from etude.models.policy import Policy
from etude.runs import atomic
from etude.runs.checkpoints import base_of, set_base
from etude.runs.run import RunFolder


@dataclass(frozen=True)
class Checkpointer:
    run: RunFolder
    ranks: ProcessGroup
    policy: Policy
    tensors: Mapping[str, Optimizer | Reference]
    """By the name of its folder in a checkpoint."""
    parts: Mapping[str, Stateful]
    """Saved as JSON, by name."""
    keep: int

    def save(self, step: int, best_step: int | None) -> None:
        ranks, checkpoints = self.ranks, self.run.checkpoints
        enter_device(self.policy.device)  # torch's writer waits only for copies from this thread's device
        state = {name: part.state_dict() for name, part in self.parts.items()}
        try:
            with ExitStack() as writing:
                if draft := ranks.on_leader(lambda: writing.enter_context(checkpoints.writing(step, state))):
                    self.policy.save(draft)
                    for name, holder in self.tensors.items():
                        save_tensors(holder, draft / name, ranks)
                    ranks.on_leader(lambda: self._make_base_relative(draft))
                ranks.on_leader(writing.close)
        except OSError as error:
            raise atomic.unwritable(checkpoints.path(step), error) from error
        ranks.on_leader(lambda: checkpoints.prune(self.keep, also=[best_step]))

    def restore(self, step: int) -> None:
        """Restores all but the weights, since the policy was loaded from that checkpoint."""
        state = self.run.checkpoints.state(step)
        try:
            for name, holder in self.tensors.items():
                load_tensors(holder, self.run.checkpoints.path(step) / name, self.ranks)
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        except (OSError, SafetensorError, KeyError) as error:
            raise self.run.checkpoints.damaged(step, error) from error

    def _make_base_relative(self, folder: Path) -> None:
        """An adapter whose base is inside the run names it by a relative path, so that the run can be moved."""
        if (base := base_of(folder)) and Path(base).resolve().is_relative_to(start := self.run.start.resolve()):
            set_base(folder, str("../../start" / Path(base).resolve().relative_to(start)))
