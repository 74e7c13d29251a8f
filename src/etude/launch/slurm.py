"""Writes scripts for Slurm's `sbatch`. Nothing here submits one."""

import functools
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from etude.core.errors import EtudeError

LARGEST_ARRAY = 1000
"""Slurm's default MaxArraySize allows no more."""

# sbatch's own --signal cannot do this: it is fixed before the time limit is known, and may come a minute early.
_SUPERVISE = """
# Near the time limit etude is told to stop and save. The job is then queued again, if it has made progress.
end=$(SLURM_TIME_FORMAT=%s scontrol --oneliner show job "$job" | sed -En 's/.* EndTime=([0-9]+) .*/\\1/p')
left=$((${end:-2**32} - $(date +%s))) SECONDS=0
warning=$((left / 5 < 600 ? left / 5 : 600))
ends_within() { timeout "$(($1 > 1 ? $1 : 1))" tail --pid="$step" -f /dev/null; }
before=$(saved_work)
run &
step=$! status=0 stopped=false
if ! ends_within "$((left - warning - SECONDS))"; then
  stopped=true
  scancel --signal=TERM "$job" || true
  ends_within "$((left - SECONDS))" || status=143
fi
((status)) || wait "$step" || status=$?
if ((status == 143)) || { $stopped && ((status)); }; then
  if (($(saved_work) > before)); then
    scontrol requeue "$job"
  elif $stopped; then
    echo "etude: the job was stopped before it could save any progress, so it is not queued again. Raise --time." >&2
  else  # When one process fails, srun stops the others, and their status hides its own.
    echo "etude: a process failed or was stopped (see above) and nothing new was saved. The job is not requeued." >&2
  fi
fi
exit "$status"
"""


def uses_gpus(device: str) -> bool:
    """`auto` goes by the cluster and not by this machine, which is often a login node with no GPU."""
    return _cluster_has_gpus() if device == "auto" else device != "cpu"


@functools.cache
def _cluster_has_gpus() -> bool:
    """Where Slurm cannot be asked, the script is for another machine, which is taken to have some."""
    if not shutil.which("sinfo"):
        return True
    resources = subprocess.run(["sinfo", "--all", "--noheader", "--format=%G"], capture_output=True, check=False)
    return resources.returncode != 0 or b"gpu" in resources.stdout


def job_script(
    arguments: Sequence[object],
    path: Path,
    out: Path,
    nodes: int,
    processes: int,
    gpus: int,
    server_nodes: int = 0,
) -> str:
    """Each of Slurm's tasks is one process. `out` holds what the job saves, and `gpus` is for each node.

    The processes take the job's first `nodes`. The leader starts servers on the `server_nodes` after them.
    """
    options = {
        "job-name": f"etude-{arguments[0]}",
        "nodes": nodes + server_nodes,
        "ntasks-per-node": processes,
        "gpus-per-node": gpus or False,
        "exclusive": True,
        "output": _log_pattern(path.parent, "slurm-%j.log"),
    }
    count = f"$((SLURM_JOB_NUM_NODES - {server_nodes}))"  # sbatch's own --nodes may have changed the total
    lines = [
        f'hosts="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n "1,{count}p" | paste -sd,)"',
        'export MASTER_ADDR="${hosts%%,*}" MASTER_PORT="$((20000 + SLURM_JOB_ID % 10000))"',
        f'export WORLD_SIZE="$(({count} * SLURM_NTASKS_PER_NODE))"',
        f'export OMP_NUM_THREADS="${{OMP_NUM_THREADS:-$(((SLURM_CPUS_ON_NODE - 1) / {processes} + 1))}}"',
    ]
    task = f'RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID" exec {_python("etude", *arguments)}'
    step = f'--nodes="{count}" --nodelist="$hosts" --ntasks="$WORLD_SIZE"'
    step += f" --kill-on-bad-exit bash -c {shlex.quote(task)}"
    return _batch_script(options, [*lines, *_supervised("$SLURM_JOB_ID", step, shlex.quote(str(out)))])


def array_script(
    arguments: Sequence[str],
    folder: Path,
    cells: Sequence[str],
    own_options: Mapping[str, object],
    at_once: int | None,
    has_gpus: bool,
) -> str:
    """Each task of the array runs `etude sweep` on its share of the cells."""
    count = min(len(cells), LARGEST_ARRAY)
    own_options = {key.replace("_", "-"): value for key, value in own_options.items()}
    names_gpus = any(key.startswith("gpus") for key in own_options)
    options = {
        "job-name": folder.name,
        "gres": has_gpus and not names_gpus and "gpu:1",
        "output": _log_pattern(folder / "slurm", "%A_%a.log"),
        **own_options,
        "array": f"0-{count - 1}" + (f"%{at_once}" if at_once else ""),
    }
    lines = [
        "shares=(",
        *(f"  {shlex.quote(','.join(cells[task::count]))}" for task in range(count)),
        ")",
        f'share="${{shares[SLURM_ARRAY_TASK_ID]}}" folder={shlex.quote(str(folder))}',
        'IFS=, read -ra cells <<<"$share"',
        'export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$SLURM_CPUS_ON_NODE}"',
    ]
    step = f'--nodes=1 --ntasks=1 {_python("etude", "sweep", *arguments)} --out "$folder" --cells "$share"'
    # One task has the array's id as its SLURM_JOB_ID, and that id would stop and requeue them all.
    job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    return _batch_script(options, [*lines, *_supervised(job, step, '"${cells[@]/#/"$folder"/cells/}"')])


def _supervised(job: str, step: str, folders: str) -> list[str]:
    """Runs a step until the time is nearly up. The arguments are shell: the job's id, srun's words, its folders."""
    return [
        f'job="{job}"',
        f"run() {{ exec srun --cpu-bind=none {step}; }}",
        f"saved_work() {{ {_python('etude.runs.saved_work')} {folders}; }}",
        _SUPERVISE.rstrip(),
    ]


def _python(module: str, *arguments: object) -> str:
    """A shell command that runs this installation, so that the job has no environment to activate."""
    return shlex.join([sys.executable, "-m", module, *map(str, arguments)])


def _batch_script(options: Mapping[str, object], lines: Sequence[str]) -> str:
    """A script that runs `lines` of shell in the present folder.

    `options` are sbatch's long options without their dashes. `true` gives a flag, and `false` leaves an option out.
    """
    options = {"requeue": True, "open-mode": "append", **options}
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
