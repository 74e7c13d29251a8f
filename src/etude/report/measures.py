"""The figures that sum up a step's groups, and the keys that they are logged under."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from etude.core.blocks import Denoising
from etude.core.environment import Transcript
from etude.core.outcomes import Outcomes
from etude.core.records import Finish, Group, Rollout
from etude.core.wording import counted
from etude.runs.attempts import tool_records
from etude.runs.logs import Record

# A user's name that etude uses too gets a suffix. So does one that already has it, which keeps two names two keys.
_OWN_PREFIX = re.compile(r"^(rewards|shaping|endings|tools|curriculum|blocks|train|eval)(_domain)*(?=/|$)")
_OWN_FIGURE = re.compile(r"(^|/)(reward|pass_rate|broken|draw_share|block_size)(_metric)*$")


def domain_key(domain: str) -> str:
    """What a domain's figures are logged under, before the slash."""
    return _OWN_PREFIX.sub(r"\g<0>_domain", domain)


def metric_key(name: str) -> str:
    return _OWN_FIGURE.sub(r"\g<0>_metric", name)


def step_measures(groups: Sequence[Group], supervised: bool, outcomes: Outcomes) -> Record:
    """The metrics of all sampled groups, with or without a gradient. `outcomes` must have seen their verdicts."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    judged = [] if supervised else [rollout for rollout in rollouts if rollout.judged]
    measures: Record = {
        "reward": mean(rollout.reward for rollout in judged),
        "pass_rate": None if outcomes.without_pass_rate() else mean(rollout.verdict.correct for rollout in judged),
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
        "verifier_errors": sum(map(_is_broken, rollouts)),
        "broken": mean(map(_is_broken, rollouts)),
        "long_prompts": sum(group.rollouts[0].finish is Finish.PROMPT_TOO_LONG for group in groups),
    }
    drawn = Counter(domain_key(group.problem.domain) for group in groups)
    measures |= {f"{domain}/draw_share": drawn[domain] / len(groups) for domain in sorted(drawn)}
    if supervised:
        return measures
    for name in sorted({name for rollout in judged for name in rollout.shaping}):
        measures[f"shaping/{name}"] = mean(rollout.shaping.get(name, 0.0) for rollout in judged)
    if endings := Counter(rollout.finish for rollout in rollouts if Transcript in rollout.extras):
        measures |= {f"endings/{finish}": endings[finish] / endings.total() for finish in sorted(endings)}
        measures["crashes"] = sum(rollout.finish is Finish.CRASHED for rollout in filter(_is_broken, rollouts))
        measures["crashes_scored"] = sum(rollout.finish is Finish.CRASHED for rollout in judged)
    if causes := Counter(cause for group in groups for cause in _causes(group)):
        measures["commonest_error"] = commonest(causes)
    tools = ToolCounts()
    for group in groups:
        for rollout in group.rollouts:
            tools.add(tool_records(group.problem, rollout))
    return measures | tools.figures() | _means_by_name(groups, outcomes)


def _means_by_name(groups: Sequence[Group], outcomes: Outcomes) -> Record:
    """The mean of each named reward, and of each domain's figures."""
    values = defaultdict[str, list[float]](list)
    for group in groups:
        domain = domain_key(group.problem.domain)
        values[f"{domain}/broken"] += map(_is_broken, group.rollouts)
        for rollout in group.judged:
            own = {metric_key(name): value for name, value in rollout.verdict.metrics.items()}
            own |= {"reward": rollout.reward, "pass_rate": rollout.verdict.correct}
            if traces := rollout.segment_extras(Denoising):
                own["block_size"] = traces[0].block_size
            for name, value in own.items():
                values[f"{domain}/{name}"].append(value)
            for name, value in rollout.verdict.rewards.items():
                values[f"rewards/{name}"].append(value)
    unknown = {f"{domain_key(domain)}/pass_rate" for domain in outcomes.without_pass_rate()}
    return {key: None if key in unknown else mean(values[key]) for key in sorted(values)}


def _is_broken(rollout: Rollout) -> bool:
    return rollout.verdict.error is not None


def _causes(group: Group) -> Iterable[str]:
    for rollout in group.rollouts:
        if rollout.verdict.error is not None:
            yield rollout.verdict.error
        elif rollout.finish is Finish.CRASHED and Transcript in rollout.extras and not group.problem.confidential:
            yield rollout.extra(Transcript).artefacts["crash"]


def commonest(errors: Counter[str]) -> str:
    return excerpt(errors.most_common(1)[0][0])


def excerpt(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 200 else f"{line[:110]} [...] {line[-80:]}"


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


FEWEST_FAILURES = 3
"""A tool is reported as failing only from this many failures on. Fewer are a model's ordinary mistakes."""

_COUNTS = ("calls", "failures", "errors")
_KEY = re.compile(r"tools/(?P<name>.+)/(?P<figure>calls|failures|errors|commonest_error)")


class ToolCounts:
    """Each tool's calls and failures in a step or an evaluation."""

    def __init__(self) -> None:
        self.counts = defaultdict[str, Counter[str]](Counter)
        self._causes = defaultdict[str, Counter[str]](Counter)

    @classmethod
    def of(cls, records: Iterable[Record]) -> "ToolCounts":
        """Adds up the tools' `figures` in these logged records."""
        totals = cls()
        for record in records:
            for key, value in record.items():
                if found := _KEY.fullmatch(key):
                    totals.add({found["name"]: {found["figure"]: value}})
        return totals

    def add(self, tools: Mapping[str, Record]) -> None:
        """Adds the `tools` of a stored attempt."""
        for name, use in tools.items():
            self.counts[name].update({key: use.get(key, 0) for key in _COUNTS})
            if "commonest_error" in use:
                self._causes[name][use["commonest_error"]] += 1

    def figures(self) -> Record:
        figures: Record = {f"tools/{name}/{key}": own[key] for name, own in sorted(self.counts.items()) for key in own}
        return figures | {f"tools/{name}/commonest_error": self._cause(name) for name in self._causes}

    def failing(self) -> Iterator[str]:
        """A few sentences on each tool that raised in most of its calls, or failed in all."""
        for name, own in sorted(self.counts.items()):
            calls = counted(own["calls"], "call")
            if own["errors"] >= FEWEST_FAILURES and own["errors"] > own["calls"] / 2:
                cause = f" The commonest error: {self._cause(name)}" if name in self._causes else ""
                yield f"The tool {name} raised in {own['errors']} of {calls}. Mend it, or its description.{cause}"
            elif own["failures"] == own["calls"] >= FEWEST_FAILURES:
                yield f"The tool {name} failed in all {calls}. The transcripts show what the model was told."

    def suspects(self) -> list[str]:
        """The tools that raised at all, or failed in most calls."""
        return sorted(name for name, own in self.counts.items() if own["errors"] or own["failures"] > own["calls"] / 2)

    def _cause(self, name: str) -> str:
        return self._causes[name].most_common(1)[0][0]
