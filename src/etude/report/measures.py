"""The figures that sum up a step's groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from etude.core.blocks import Denoising
from etude.core.environment import Transcript
from etude.core.records import Finish, Group
from etude.runs.logs import Record


def step_measures(groups: Sequence[Group], supervised: bool) -> Record:
    """Covers every group that was sampled, whether or not it gave a gradient."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    judged = [] if supervised else [rollout for rollout in rollouts if rollout.judged]
    measures = {
        "reward": mean(rollout.reward for rollout in judged),
        "pass_rate": mean(rollout.verdict.correct for rollout in judged),
        "no_signal": mean(not group.has_signal for group in groups),
        "truncated": mean(rollout.finish.truncated for rollout in rollouts),
        "length": mean(len(rollout.tokens) for rollout in rollouts),
        "tokens": sum(len(rollout.tokens) for rollout in rollouts),
        # The mean surprise at the sampled tokens estimates the entropy at no cost.
        "entropy": mean(
            -logprob
            for rollout in judged
            for logprob, own in zip(rollout.logprobs, rollout.sampled, strict=True)
            if own
        ),
        "verifier_errors": sum(rollout.verdict.error is not None for rollout in rollouts),
        "long_prompts": sum(group.rollouts[0].finish is Finish.PROMPT_TOO_LONG for group in groups),
    }
    drawn = Counter(group.problem.domain for group in groups)
    measures |= {f"{domain}/draw_share": drawn[domain] / len(groups) for domain in sorted(drawn)}
    if supervised:
        return measures
    if endings := Counter(rollout.finish for rollout in rollouts if Transcript in rollout.extras):
        measures |= {f"endings/{finish}": endings[finish] / endings.total() for finish in sorted(endings)}
        measures["crashes_scored"] = sum(rollout.finish is Finish.CRASHED for rollout in judged)
    values = defaultdict(list)
    for group in groups:
        for rollout in group.judged:
            own = {"reward": rollout.reward, "pass_rate": rollout.verdict.correct, **rollout.verdict.metrics}
            if trace := rollout.extras.get(Denoising):
                own["block_size"] = trace.block_size
            for name, value in own.items():
                values[f"{group.problem.domain}/{name}"].append(value)
    return measures | {name: mean(values[name]) for name in sorted(values)}


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
