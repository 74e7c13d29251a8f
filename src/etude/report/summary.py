"""What a run changed, in a few lines."""

import shlex
from collections.abc import Iterator, Sequence

from etude.core.records import Finish
from etude.core.wording import counted, printable
from etude.report.diagnosis import WINDOW, Diagnosis
from etude.report.headline import (
    describe_losses,
    headline_of,
    lacks_pass_rate,
    moment,
    named_rewards,
    reward_text,
    rough_percent,
)
from etude.report.history import Period, describe_change, describe_target, periods_of
from etude.report.learning import is_it_learning
from etude.report.measures import excerpt, mean
from etude.runs.logs import Record
from etude.runs.run import RunFolder

EXAMPLES = 3


def summarise(run: RunFolder) -> str:
    periods = periods_of(run)
    latest, seconds = periods[-1], [step["seconds"] for period in periods for step in period.steps]
    faults = Diagnosis.of(latest.steps, len(seconds)).lasting()
    lines = [f"warning: {fault.advice}" for fault in faults if fault.is_urgent]
    lines += [line for name in run.config().get("stages", {}) for line in _stage(name, run.stage(name))]
    lines += [f"Trained {counted(len(seconds), 'step')} in {sum(seconds):.0f} s: {run.path}"]
    for period in periods:
        lines += [*_training(period.steps), *_held_out(period)]
    if any(period.evals for period in periods):
        learning = is_it_learning(latest.evals, latest.attempts.__getitem__, latest.start)
        lines += filter(None, [describe_target(run.config(), latest)])
        lines += [f"Is it learning? {learning.headline} {learning.sentence}", *_examples(latest)]
    if kept := run.checkpoints.steps():
        best = run.checkpoints.state(kept[-1])["progress"]["best_step"]
        lines += ["", f"Latest checkpoint: step {kept[-1]}" + ("" if best is None else f"; best: step {best}")]
    lines += [f"warning: {fault.advice}" for fault in faults if not fault.is_urgent]
    lines.append(f"For curves and rollouts: etude report {shlex.quote(str(run.path))}")
    return printable("\n".join(lines))


def _stage(name: str, stage: RunFolder) -> list[str]:
    seconds = [step["seconds"] for step in stage.metrics]
    held_out = (line for period in periods_of(stage) for line in _held_out(period))
    return [f"Stage {name}: {counted(len(seconds), 'step')} in {sum(seconds):.0f} s", *held_out, ""]


def _training(steps: Sequence[Record]) -> Iterator[str]:
    if not steps:
        return
    span = max(1, min(WINDOW, len(steps) // 2))
    key = "reward" if any(own["reward"] is not None for own in steps) else "loss"

    def change(name: str) -> str:
        ends = (steps[:span], steps[-span:])[: len(steps)]
        return " -> ".join(reward_text(mean(own[name] for own in end if own.get(name) is not None)) for end in ends)

    broken = mean(step.get("broken", 0) for step in (*steps[:span], *steps[-span:]))
    yield f"Training {key}: {change(key)}" + (
        f" ({rough_percent(broken)} of rollouts broke and are left out)" if broken else ""
    )
    if len(names := dict.fromkeys(name for step in steps for name in named_rewards(step))) > 1:
        yield from (f"  {name}: {change(name)}" for name in names)


def _held_out(period: Period) -> Iterator[str]:
    """Each domain's first and latest evaluation, and the changes that were made to the run."""
    first, last = ({record["task"]: record for record in order} for order in (period.evals[::-1], period.evals))
    for task, after in last.items():
        ends = [after] if first[task] is after else [first[task], after]
        figure = headline_of(ends)
        facts = [counted(after["problems"], "problem")]
        if interval := figure.interval(after):
            facts.append(f"95% interval {' to '.join(map(figure.text, interval))}")
        if any(end["truncated"] for end in ends):
            facts.append(f"cut off {' -> '.join(rough_percent(end['truncated']) for end in ends)}")
        facts += [f"{moment(end)}, {lost}" for end in ends if (lost := describe_losses([end]))]
        values = "mean reward " * (not figure.is_share) + " -> ".join(figure.text(end[figure.key]) for end in ends)
        yield f"Held-out {task}: {values} {moment(after)} ({'; '.join(facts)})"
        if len(names := named_rewards(after)) > 1:
            yield from (f"  {name}: {' -> '.join(reward_text(end.get(name)) for end in ends)}" for name in names)
    yield from map(describe_change, period.changes)


def _examples(period: Period) -> Iterator[str]:
    """One problem of each kind (gained, lost, still wrong, still right), so that the choice does not flatter."""
    if len(period.attempts) < 2:
        return
    first, *_, last = period.attempts.values()
    unrated = {record["task"] for record in period.evals if lacks_pass_rate(record)}
    earlier = {attempt["problem"]: attempt for attempt in filter(_was_judged, first)}
    kinds: dict[tuple[bool, bool], tuple[Record, Record]] = {}
    for after in filter(_was_judged, last):
        if (before := earlier.get(after["problem"])) and "completion" in after:
            by_reward = before["score"] > after["score"], after["score"] > before["score"]
            kind = by_reward if after["domain"] in unrated else (before["correct"], after["correct"])
            kinds.setdefault(kind, (before, after))
    order = [(False, True), (True, False), (False, False), (True, True)]
    for before, after in [kinds[kind] for kind in order if kind in kinds][:EXAMPLES]:
        yield from ("", f"  {excerpt(_question(after['prompt']))}")
        for label, attempt in (("before", before), ("after ", after)):
            outcome = "right" if attempt["correct"] else "wrong"
            verdict = f"reward {reward_text(attempt['score'])}" if attempt["domain"] in unrated else outcome
            yield f"    {label} {verdict}: {excerpt(attempt['completion'])}"


def _was_judged(attempt: Record) -> bool:
    return attempt["error"] is None and attempt["finish"] != Finish.CRASHED


def _question(prompt: str | Sequence[Record]) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])
