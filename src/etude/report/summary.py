"""What a run changed, in a few lines."""

import shlex
import textwrap
from collections.abc import Sequence

from etude.core.wording import counted, percent, printable
from etude.report.diagnosis import WINDOW, Diagnosis
from etude.report.learning import is_it_learning
from etude.report.measures import mean
from etude.runs.logs import Record
from etude.runs.run import RunFolder

EXAMPLES = 3


def summarise(run: RunFolder) -> str:
    steps, evals = list(run.metrics), list(run.evals)
    lines = [line for name in run.config().get("stages", {}) for line in _stage(name, run.stage(name))]
    lines += [f"Trained {counted(len(steps), 'step')} in {sum(step['seconds'] for step in steps):.0f} s: {run.path}"]
    if steps:
        key = "loss" if steps[0]["pass_rate"] is None else "reward"
        span = max(1, min(WINDOW, len(steps) // 2))
        first, last = (mean(step[key] or 0.0 for step in part) for part in (steps[:span], steps[-span:]))
        lines.append(f"Training {key}: {first:.3f} -> {last:.3f}")
    if evals:
        learning = is_it_learning(evals, run.eval_attempts)
        lines += [*_changes(evals), f"Is it learning? {learning.headline} {learning.sentence}"]
        lines += _examples(run, evals[0]["step"], evals[-1]["step"])
    if kept := run.checkpoints.steps():
        best = run.checkpoints.state(kept[-1])["progress"]["best_step"]
        lines += ["", f"Latest checkpoint: step {kept[-1]}" + ("" if best is None else f"; best: step {best}")]
    lines += [f"warning: {fault.advice}" for fault in Diagnosis.of(steps, len(steps)).lasting()]
    lines.append(f"For curves and rollouts: etude report {shlex.quote(str(run.path))}")
    return printable("\n".join(lines))


def _stage(name: str, stage: RunFolder) -> list[str]:
    seconds = [step["seconds"] for step in stage.metrics]
    return [f"Stage {name}: {counted(len(seconds), 'step')} in {sum(seconds):.0f} s", *_changes(list(stage.evals)), ""]


def _changes(evals: Sequence[Record]) -> list[str]:
    before, after = ([record for record in evals if record["step"] == evals[end]["step"]] for end in (0, -1))
    return list(map(_change, before, after))


def _change(before: Record, after: Record) -> str:
    low, high = after["interval"] or (None, None)
    return (
        f"Held-out {after['task']}: {percent(before['pass@1'])} -> {percent(after['pass@1'])} at step {after['step']} "
        f"({counted(after['problems'], 'problem')}; 95% interval {percent(low)} to {percent(high)})"
    )


def _examples(run: RunFolder, first_step: int, last_step: int) -> list[str]:
    """One problem of each kind (gained, lost, still wrong, still right), so that the choice does not flatter."""
    earlier = {attempt["problem"]: attempt for attempt in run.eval_attempts(first_step)}
    kinds: dict[tuple[bool, bool], tuple[Record, Record]] = {}
    for after in run.eval_attempts(last_step):
        if (before := earlier.get(after["problem"])) and "completion" in after:
            kinds.setdefault((before["correct"], after["correct"]), (before, after))
    order = [(False, True), (True, False), (False, False), (True, True)]
    lines = []
    for before, after in [kinds[kind] for kind in order if kind in kinds][:EXAMPLES]:
        lines += ["", f"  {_one_line(_question(after['prompt']))}"]
        for label, attempt in (("before", before), ("after ", after)):
            lines.append(
                f"    {label} {'right' if attempt['correct'] else 'wrong'}: {_one_line(attempt['completion'])}"
            )
    return lines


def _question(prompt: str | Sequence[Record]) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


def _one_line(text: str) -> str:
    line = textwrap.shorten(text, len(text) + 8)
    return line if len(line) <= 200 else f"{line[:110]} [...] {line[-80:]}"
