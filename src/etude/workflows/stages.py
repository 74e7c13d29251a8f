"""The earlier stages of a recipe. Each is the recipe itself with some settings changed, and hands on its model."""

import re
from collections.abc import Mapping
from typing import Any

from etude.core.decoding import TRUNCATION_KEYS, Decoding
from etude.core.errors import EtudeError
from etude.core.recipes import override
from etude.core.settings import Settings, flatten
from etude.objectives.objective import Objective


def stage_tables(table: Mapping[str, Any], kind: type[Settings]) -> dict[str, dict[str, Any]]:
    """The whole table of each of `table`'s earlier stages, in order."""
    shared, stages = {key: value for key, value in table.items() if key != "stages"}, table.get("stages") or {}
    if not isinstance(stages, Mapping):
        raise EtudeError("stages is a table with a table for each earlier stage, such as [stages.sft].")
    tables = {}
    for name, changes in stages.items():
        if changes is False:
            continue
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise EtudeError(f"The stage '{name}' needs a name of letters, digits, _ and -, since it names a folder.")
        # Were it inherited, giving the run more steps would change a stage that has finished.
        if not isinstance(changes, Mapping) or "steps" not in changes or changes.get("stages"):
            raise EtudeError(f"stages.{name} must be a table that sets its own steps, and has no stages of its own.")
        whole, own = override(shared, changes, kind), flatten(changes)
        if Objective.parse(whole.get("objective", "grpo"), f"stages.{name}.objective.").supervised:
            unsampled = {"group_size": 1, "sampling.temperature": 1.0}
            unsampled |= {f"sampling.{key}": getattr(Decoding(), key) for key in TRUNCATION_KEYS}
            whole = override(whole, {key: value for key, value in unsampled.items() if key not in own})
            whole["curriculum"] = override({}, changes).get("curriculum", "shuffle")  # the run's may need rewards
        tables[name] = whole
    return tables


def spelt_out(stage: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A stage's whole table, with `false` for what it lacks and would otherwise inherit when it is read back."""
    if stage.get("name") != shared.get("name"):
        return dict(stage)
    table = dict(stage)
    for key, inherited in shared.items():
        if key not in stage:
            table[key] = False
        elif isinstance(stage[key], Mapping) and isinstance(inherited, Mapping):
            table[key] = spelt_out(stage[key], inherited)
    return table
