"""Tells the run folder, the terminal and MLPerf's log what a run has done."""

from collections.abc import Sequence
from dataclasses import dataclass

from etude.core.distributed import ProcessGroup
from etude.report.terminal import TrainingDisplay
from etude.runs.logs import Log, Record
from etude.runs.run import RunFolder
from etude.train.mllog import Mllog


@dataclass(frozen=True)
class RunLogger:
    run: RunFolder
    ranks: ProcessGroup
    display: TrainingDisplay
    mllog: Mllog

    def step(self, metrics: Record, attempts: Sequence[Record]) -> None:
        self._append(self.run.rollouts(metrics["step"]), attempts)
        self._append(self.run.metrics, [metrics])
        self.mllog.step_ends(metrics)
        self.display.step(metrics)

    def evaluation(self, step: int, domains: Sequence[Record], attempts: Sequence[Record], figure: float) -> None:
        self._append(self.run.eval_attempts(step), attempts)
        self._append(self.run.evals, domains)
        self.mllog.evaluation_ends(step, figure)
        for domain in domains:
            self.display.evaluation(domain)

    def _append(self, log: Log, records: Sequence[Record]) -> None:
        self.ranks.on_leader(lambda: log.append(records))
