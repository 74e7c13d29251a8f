"""Runs a grid's unfinished cells here, or writes a Slurm array that does."""

import functools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from etude.core.errors import EtudeError
from etude.core.wording import counted
from etude.launch import slurm
from etude.launch.interruption import Interrupted, handling_stop_signals
from etude.report.comparison import Comparison
from etude.report.terminal import Display
from etude.runs import atomic
from etude.runs.sweep import Outcome, SweepFolder
from etude.sweep import workers
from etude.sweep.grid import Grid, Job


def faults_in(jobs: Sequence[Job], chosen: int) -> dict[str, str]:
    """By cell, the settings that cannot work. It is an error if that is so of all the `chosen` cells."""
    if not jobs:
        return {}
    from etude.sweep.cell import fault_in  # imports torch

    faults = {job.cell.name: fault for job in jobs if (fault := fault_in(job))}
    if len(faults) == chosen:
        name = jobs[0].cell.name
        raise EtudeError(f"No cell can run. The first, {name}:\n{faults[name]}")
    return faults


def run(grid: Grid, chosen: Sequence[Job], folder: SweepFolder, at_once: int | None, display: Display) -> None:
    """Runs the chosen cells that are not done, those that failed before too."""
    jobs = _prepare(grid, chosen, folder, display)
    if not jobs:
        return
    free = workers.slots(at_once)
    cells = counted(len(chosen), "cell")
    display.note(f"Running {len(jobs)} of {cells}, {len(free)} at a time. Logs: {folder.path}/cells/*/log.txt")
    outcomes = workers.run_all(jobs, functools.partial(_work, folder=folder), free)
    try:
        with handling_stop_signals(_stop), closing(outcomes):
            for count, (job, outcome) in enumerate(outcomes, 1):
                folder.record(job.cell, outcome)
                line = f"{count}/{len(jobs)} {job.cell.name}: {outcome.status}"
                display.note(f"{line}. {outcome.error}" if outcome.error else line)
    except KeyboardInterrupt:
        display.note(f"Stopped. The same command resumes {folder.path}.")
        raise


def write_array(
    grid: Grid,
    chosen: Sequence[Job],
    folder: SweepFolder,
    arguments: Sequence[str],
    at_once: int | None,
    display: Display,
) -> Path | None:
    """The script for the chosen cells that are not done, if any. `arguments` are the sweep and its overrides."""
    names = [job.cell.name for job in _prepare(grid, chosen, folder, display)]
    if not names:
        return None
    script = folder.path / "slurm" / "array.sh"
    atomic.write_text(script, slurm.array_script(arguments, folder.path, names, grid.slurm, at_once))
    return script


def tabulate(folder: SweepFolder) -> Comparison:
    with folder.writing():
        comparison = Comparison.of(folder.outcomes())
        atomic.write_text(folder.path / "results.md", comparison.markdown())
        atomic.write_text(folder.path / "results.csv", comparison.csv())
    return comparison


def _prepare(grid: Grid, chosen: Sequence[Job], folder: SweepFolder, display: Display) -> list[Job]:
    """The jobs left to run. Those with faulty settings are recorded as failed."""
    folder.check({})
    jobs = [job for job in chosen if folder.outcome(job.cell).status != "done"]
    faults = faults_in(jobs, len(chosen))
    folder.lay_out([job.cell for job in grid.jobs])
    for job in jobs:
        if fault := faults.get(job.cell.name):
            folder.record(job.cell, Outcome("failed", error=fault))
    if faults:
        name = next(iter(faults))
        display.warn(f"Faulty settings leave out {counted(len(faults), 'cell')}. The first, {name}: {faults[name]}")
    return [job for job in jobs if job.cell.name not in faults]


def _work(job: Job, folder: SweepFolder) -> Outcome:
    from etude.sweep.cell import run_evaluation  # imports torch, which must wait until the worker has its device

    return run_evaluation(job, folder)


def _stop(number: int) -> NoReturn:
    raise Interrupted(number)
