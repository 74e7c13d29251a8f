"""One job over several of Slurm's machines."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from etude.workflows.slurm import batch_script, etude_command, log_pattern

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
        "output": log_pattern(path.parent, "slurm-%j.log"),
    }
    task = f'RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" exec {etude_command(*arguments)}'
    lines = [
        'MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"',
        'export MASTER_ADDR MASTER_PORT="$((20000 + SLURM_JOB_ID % 10000))" WORLD_SIZE="$SLURM_NTASKS"',
        "status=0",
        f"srun --kill-on-bad-exit --cpu-bind=none bash -c {shlex.quote(task)} || status=$?",
        f'if [ "$status" = {_STOPPED} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
        'exit "$status"',
    ]
    return batch_script(options, lines)
