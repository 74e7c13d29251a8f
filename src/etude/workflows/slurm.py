"""Writes scripts for Slurm's `sbatch`. Nothing here submits one."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from etude.core.errors import EtudeError

LARGEST_ARRAY = 1000
"""Slurm's default MaxArraySize allows no more."""


def etude_command(*arguments: object) -> str:
    """A shell command that runs this installation, so that the job has no environment to activate."""
    return shlex.join([sys.executable, "-m", "etude", *map(str, arguments)])


def batch_script(options: Mapping[str, object], lines: Sequence[str]) -> str:
    """A script that runs `lines` of shell in the present folder.

    `options` are sbatch's long options without their dashes. `true` gives a flag, and `false` leaves an option out.
    """
    directives = [_directive(name, value) for name, value in options.items() if value is not False]
    return "\n".join(
        ["#!/bin/bash", *directives, "set -euo pipefail", f"cd {shlex.quote(str(Path.cwd()))}", *lines, ""]
    )


def log_pattern(folder: Path, name: str) -> str:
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
