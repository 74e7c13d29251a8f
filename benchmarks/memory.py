"""The memory that `etude train --dry-run` estimates, beside the peak that a run reaches.

    .venv/bin/python benchmarks/memory.py [CASE ...]

Each case trains SmolLM2-135M-Instruct for two steps in new processes, on prompts of the length that the estimate
assumes, with a reward that leaves no group flat. On a CPU the peak is the largest process's resident set.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from etude.config.overrides import override
from etude.config.recipes import parse_overrides
from etude.training.memory import GIB, PROMPT_TOKENS
from etude.training.planning import hardware_for, plan_memory
from etude.training.recipe import Recipe

COMMON = [
    "model.name=HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.chat=false",
    "model.device=cpu",
    "steps=2",
    "prompts_per_step=2",
    "group_size=6",
    "sampling.max_tokens=32",
    "eval=false",
]
CASES = {
    "lora": (1, []),
    "recomputed": (1, ["model.activation_checkpointing=true"]),
    "all_weights": (1, ["model.lora=false"]),
    "sharded": (2, ["model.lora=false"]),
    "diffusion": (1, ["model.adapt_block_size=8", "objective.name=d1", "objective.epochs=1", "sampling.steps=4"]),
}
REWARD = "import zlib\ndef scattered(completion, row):\n    return zlib.crc32(completion.encode()) / 2**32\n"


def measure(folder: Path, processes: int, settings: list[str]) -> dict[str, float]:
    starts = ("Once", "Then", "Now", "So")
    rows = (json.dumps({"prompt": start + " and then the" * (PROMPT_TOKENS // 3)}) for start in starts)
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "reward.py").write_text(REWARD)
    (folder / "recipe.toml").touch()
    task = ["task.name=custom", f"task.train={folder}/rows.jsonl", f"task.verifier={folder}/reward.py:scattered"]
    settings = [*COMMON, *task, *settings]
    command = ["train", folder / "recipe.toml", *settings, "--out", folder / "run", "--processes", processes]
    child = subprocess.Popen([sys.executable, "-m", "etude", *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("The run failed.")
    recipe = Recipe.resolve(override({}, parse_overrides(settings)))
    estimated = plan_memory(recipe, hardware_for(recipe, processes, processes)).peak / GIB
    peak = usage.ru_maxrss * 1024 / GIB
    return {"estimated": round(estimated, 2), "measured": round(peak, 2), "error": round(estimated / peak - 1, 3)}


def main() -> None:
    results = {}
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(Path(folder), *CASES[name])
        print(name, results[name], file=sys.stderr)
    print(json.dumps({"worst_error": max(abs(each["error"]) for each in results.values()), **results}))


if __name__ == "__main__":
    main()
