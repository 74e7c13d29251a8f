"""A rollout as it is stored, by training and evaluation alike."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

from etude.core.blocks import Denoising
from etude.core.environment import Transcript
from etude.core.errors import EtudeError
from etude.core.protocols import ChatRenderer
from etude.core.records import Finish, Group, Problem, Rollout, Segment, Success, Tokens, Verdict
from etude.core.views import MASK
from etude.data.messages import with_suffix
from etude.runs.logs import Record

_TRACED = ("block_size", "block_ends", "steps", "revealed_at", "approximations")
_MOST_OF_A_LONG_PROMPT = 2000
_PART_OF_A_CHARACTER = "\ufffd"


def attempt_record(problem: Problem, sample: int, rollout: Rollout, renderer: ChatRenderer | None) -> Record:
    """The stored form of a rollout. For a confidential problem it holds only figures, and no text or ids."""
    record: Record = {
        "problem": problem.id,
        "domain": problem.domain,
        "sample": sample,
        "correct": rollout.verdict.correct,
        "score": rollout.verdict.score,
        "reward": rollout.reward,
        "metrics": dict(rollout.verdict.metrics),
        "error": rollout.verdict.error,
        "finish": rollout.finish.value,
        "length": len(rollout.tokens) or rollout.passes,  # a chat server gives a count and no ids
        "passes": rollout.passes,
    }
    if rollout.verdict.rewards:
        record["rewards"] = dict(rollout.verdict.rewards)
    if rollout.verdict.success is not Success.STATED:
        record["success"] = rollout.verdict.success.value
    if rollout.shaping:
        record["shaping"] = dict(rollout.shaping)
    replayer = renderer if rollout.passes and not problem.confidential else None
    if len(rollout.segments) > 1:
        record["segments"] = [_segment_record(each, problem.confidential, replayer) for each in rollout.segments]
    elif traces := rollout.segment_extras(Denoising):
        record["denoising"] = _denoising_record(traces[0], replayer)
    if tools := tool_records(problem, rollout):
        record["tools"] = tools
    if problem.confidential:
        return record
    episode = rollout.extras.get(Transcript)
    prompt = with_suffix(episode.prompt or problem.prompt, episode.prompt_suffix) if episode else problem.prompt
    if rollout.finish is Finish.PROMPT_TOO_LONG:  # it may have millions of characters
        whole = prompt if isinstance(prompt, str) else "\n\n".join(str(message["content"]) for message in prompt)
        prompt = prompt if len(whole) <= _MOST_OF_A_LONG_PROMPT else f"{whole[:_MOST_OF_A_LONG_PROMPT]} [...]"
    record |= {"prompt": prompt, "completion": rollout.text, "tokens": rollout.tokens}
    if episode:
        record |= {"transcript": list(episode.messages), "artefacts": dict(episode.artefacts)}
    return record


def _segment_record(segment: Segment, confidential: bool, renderer: ChatRenderer | None) -> Record:
    record: Record = {"length": len(segment.tokens), "finish": segment.finish.value}
    if trace := segment.extras.get(Denoising):
        record["denoising"] = _denoising_record(trace, renderer)
    return record if confidential else record | {"context": segment.prompt, "tokens": segment.tokens}


def _denoising_record(trace: Denoising, renderer: ChatRenderer | None) -> Record:
    return {key: getattr(trace, key) for key in _TRACED} | (_replay(trace, renderer) if renderer else {})


def tool_records(problem: Problem, rollout: Rollout) -> dict[str, Record]:
    """The counts of calls, failures and errors for each tool that was called."""
    records: dict[str, Record] = {}
    for name, use in rollout.extra(Transcript).tools.items() if Transcript in rollout.extras else ():
        records[name] = {"calls": use.calls, "failures": use.failures, "errors": len(use.errors)}
        if use.errors and not problem.confidential:
            records[name]["commonest_error"] = " ".join(statistics.mode(use.errors).split())[:200]
    return records


def training_attempts(groups: Sequence[Group], renderer: ChatRenderer) -> list[Record]:
    return [
        {"draw": group.draw.id, "advantage": advantage, **attempt_record(group.problem, sample, rollout, renderer)}
        for group in groups
        for sample, (rollout, advantage) in enumerate(zip(group.rollouts, group.advantages, strict=True))
    ]


def verdict_of(attempt: Record) -> Verdict:
    """A stored attempt's verdict, without its metrics and separate rewards."""
    success = Success(attempt.get("success", Success.STATED))
    return Verdict(attempt["correct"], attempt["score"], error=attempt["error"], success=success)


def refuse_if_all_broken(attempts: Sequence[Record]) -> None:
    if all(attempt["error"] is not None for attempt in attempts):
        count, first = len(attempts), attempts[0]
        if all(attempt["finish"] == Finish.CRASHED for attempt in attempts):
            raise EtudeError(f"All {count} episodes crashed. The first: {first['error']}")
        raise EtudeError(f"The verifier broke on all {count} completions. The first: {first['error']}")


def _replay(trace: Denoising, renderer: ChatRenderer) -> Record:
    """The canvas as text, position by position, so that the report can replay it without the tokenizer."""

    def spelt(token: int) -> str | None:
        return None if token == MASK else _spelling(renderer.decode, token) or None

    pieces: list[str | None] = []
    for is_split, run in itertools.groupby(trace.canvas, lambda token: _PART_OF_A_CHARACTER in (spelt(token) or "")):
        tokens = tuple(run)
        pieces += [""] * (len(tokens) - 1) + [renderer.decode(tokens)] if is_split else map(spelt, tokens)
    return {
        "pieces": pieces,
        "withdrawn": [(place, spelt(token), *passes) for place, token, *passes in trace.withdrawn],
    }


@functools.lru_cache(maxsize=2**17)
def _spelling(decode: Callable[[Tokens], str], token: int) -> str:
    """The token as it reads after another, since some tokenizers drop a text's first space."""
    return decode((token, token)).removeprefix(decode((token,)))
