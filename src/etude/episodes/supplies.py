"""What an objective `Needs` of an episode beyond what the sampler records: retries, verifications, a second prompt."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from etude.core.blocks import Denoising
from etude.core.errors import EtudeError
from etude.core.needs import Predictions, StepRewards, TeacherPrompt
from etude.core.protocols import Codec
from etude.core.records import Problem, Rollout, Tokens, Verdict
from etude.tasks import prompts


async def until_correct(tries: Iterable[Awaitable[list[Rollout]]]) -> list[Rollout]:
    """The sampler batches each try with those of the step's other problems."""
    rollouts: list[Rollout] = []
    for attempt in tries:
        rollouts += await attempt
        if rollouts[-1].verdict.correct:
            break
    return rollouts


async def reward_steps(
    group: Sequence[Rollout], judge: Callable[[Tokens], Awaitable[Verdict]], codec: Codec, max_tokens: int
) -> None:
    """Verifies each distinct prediction of the group once, and no final answer again."""
    rollouts = [rollout for rollout in group if rollout.judged]
    predicted = [_predicted_answers(rollout, codec, max_tokens) for rollout in rollouts]
    verdicts = {rollout.tokens: rollout.verdict for rollout in rollouts}
    new = list(dict.fromkeys(answer for answers in predicted for answer in answers if answer not in verdicts))
    verdicts |= zip(new, await asyncio.gather(*map(judge, new)), strict=True)
    for rollout, answers in zip(rollouts, predicted, strict=True):
        rollout.extras[StepRewards] = StepRewards(tuple(verdicts[answer].score for answer in answers))
        if error := next(filter(None, (verdicts[answer].error for answer in answers)), None):
            rollout.verdict = Verdict.broken(f"On an unfinished prediction: {error}")


def teacher_prompt(problem: Problem, template: str, codec: Codec, max_tokens: int) -> TeacherPrompt:
    where = f"objective.estimator.teacher_prompt, on problem {problem.id} of {problem.domain}"
    row = {**problem.row, "solution": problem.solution}
    if missing := [field for field in sorted(prompts.fields_in(template) - {"question"}) if row.get(field) is None]:
        raise EtudeError(f"{where}: it has no {missing[0]}. Remove {{{missing[0]}}}, or use rows that have one.")
    tokens = codec.encode_prompt(prompts.fill(template, problem.prompt, row))
    if len(tokens) + max_tokens > codec.context:
        raise EtudeError(f"{where}: it leaves no room for the canvas. Shorten it, or max_tokens.")
    return TeacherPrompt(tokens)


def _predicted_answers(rollout: Rollout, codec: Codec, max_tokens: int) -> list[Tokens]:
    """Each cut as a final answer is: at the length limit, and after its first stop token."""
    limit, stops = rollout.extra(Denoising).body_start + max_tokens, codec.stop_tokens
    return [
        filled[: next((place + 1 for place, token in enumerate(filled[:limit]) if token in stops), limit)]
        for filled in rollout.extra(Predictions).filled
    ]
