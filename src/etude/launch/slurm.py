"""Writes scripts for Slurm's `sbatch`. Nothing here submits one."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from etude.core.errors import EtudeError

LARGEST_ARRAY = 1000
"""Slurm's default MaxArraySize allows no more."""
WARNING_SECONDS = 600
"""Before its time is up a job is told to stop, so that it can finish an update and save."""
_STOPPED = 128 + 15


def job_script(arguments: Sequence[object], path: Path, nodes: int, processes: int, has_gpus: bool) -> str:
    """Each of Slurm's tasks is one process. A job that is pre-empted or out of time is queued again, and resumes."""
    options = {
        "job-name": f"etude-{arguments[0]}",
        "nodes": nodes,
        "ntasks-per-node": processes,
        "gpus-per-node": has_gpus and processes,
        "exclusive": True,
        "requeue": True,
        "signal": f"TERM@{WARNING_SECONDS}",
        "open-mode": "append",
        "output": _log_pattern(path.parent, "slurm-%j.log"),
    }
    task = f'RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" exec {_etude_command(*arguments)}'
    lines = [
        'MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"',
        'export MASTER_ADDR MASTER_PORT="$((20000 + SLURM_JOB_ID % 10000))" WORLD_SIZE="$SLURM_NTASKS"',
        "status=0",
        f"srun --kill-on-bad-exit --cpu-bind=none bash -c {shlex.quote(task)} || status=$?",
        f'if [ "$status" = {_STOPPED} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
        'exit "$status"',
    ]
    return _batch_script(options, lines)


def array_script(
    arguments: Sequence[str], folder: Path, cells: Sequence[str], own_options: Mapping[str, object], at_once: int | None
) -> str:
    """Each task of the array runs `etude sweep` on its share of the cells."""
    count = min(len(cells), LARGEST_ARRAY)
    options = {
        "job-name": folder.name,
        "gres": "gpu:1",
        "output": _log_pattern(folder / "slurm", "%A_%a.log"),
        "signal": "B:TERM@300",  # time to save before the limit
        **{key.replace("_", "-"): value for key, value in own_options.items()},
        "array": f"0-{count - 1}" + (f"%{at_once}" if at_once else ""),
    }
    lines = [
        "cells=(",
        *(f"  {shlex.quote(','.join(cells[task::count]))}" for task in range(count)),
        ")",
        f'exec {_etude_command("sweep", *arguments, "--out", folder)} --cells "${{cells[SLURM_ARRAY_TASK_ID]}}"',
    ]
    return _batch_script(options, lines)


def _etude_command(*arguments: object) -> str:
    """A shell command that runs this installation, so that the job has no environment to activate."""
    return shlex.join([sys.executable, "-m", "etude", *map(str, arguments)])


def _batch_script(options: Mapping[str, object], lines: Sequence[str]) -> str:
    """A script that runs `lines` of shell in the present folder.

    `options` are sbatch's long options without their dashes. `true` gives a flag, and `false` leaves an option out.
    """
    directives = [_directive(name, value) for name, value in options.items() if value is not False]
    return "\n".join(
        ["#!/bin/bash", *directives, "set -euo pipefail", f"cd {shlex.quote(str(Path.cwd()))}", *lines, ""]
    )


def _log_pattern(folder: Path, name: str) -> str:
    """For the `output` option. Slurm fills in the % marks of `name`, and must leave those of the folder alone."""
    return f"{str(folder).replace('%', '%%')}/{name}"


def _directive(name: str, value: object) -> str:
    if not re.fullmatch(r"[a-z][a-z_-]*", name):
        raise EtudeError(f"slurm: {name!r:.80} is not one of sbatch's long options, such as partition or time.")
    option = f"#SBATCH --{name.replace('_', '-')}"
    if value is True:
        return option
    if not isinstance(value, str | int | float | Path) or re.search(r'["\\\x00-\x1f]', text := str(value)):
        raise EtudeError(f'slurm.{name} must be a number, or a line of text without " or \\, not {value!r:.80}.')
    return f"{option}={text}" if re.fullmatch(r"[\w@%+=:,./-]+", text) else f'{option}="{text}"'
