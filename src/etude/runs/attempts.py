"""A rollout as it is stored, by training and evaluation alike."""

from etude.core.blocks import Denoising
from etude.core.records import Problem, Rollout
from etude.runs.logs import Record

_TRACED = ("block_size", "block_ends", "steps", "revealed_at", "approximations")


def attempt_record(problem: Problem, sample: int, rollout: Rollout) -> Record:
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
        "length": len(rollout.tokens),
        "passes": rollout.passes,
    }
    if trace := rollout.extras.get(Denoising):
        record["denoising"] = {key: getattr(trace, key) for key in _TRACED}
    if not problem.confidential:
        prompt = problem.prompt if isinstance(problem.prompt, str) else [dict(message) for message in problem.prompt]
        record |= {"prompt": prompt, "completion": rollout.text, "tokens": rollout.tokens}
    return record
