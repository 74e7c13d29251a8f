"""What an objective `Needs` of an episode beyond what the sampler records: retries, verifications, a second prompt."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from etude.core.blocks import Denoising
from etude.core.errors import EtudeError
from etude.core.needs import Needs, Predictions, StepRewards, TeacherPrompt
from etude.core.protocols import Codec, Request
from etude.core.records import Problem, Rollout, Tokens, Verdict
from etude.tasks import prompts


@dataclass(frozen=True)
class Supplies:
    problem: Problem
    needs: Needs
    codec: Codec
    play: Callable[[Request], Awaitable[Rollout]]
    judge: Callable[[Tokens], Awaitable[Verdict]]

    async def roll_out(self, requests: Sequence[Request]) -> list[Rollout]:
        """A rollout for each of a group's requests or, under `until_correct`, for the first few."""
        max_tokens = requests[0].decoding.max_tokens
        teacher = self.needs.teacher_prompt and self._teacher_prompt(self.needs.teacher_prompt, max_tokens)
        if self.needs.until_correct:
            rollouts = await self._until_correct(requests)
        else:
            rollouts = await asyncio.gather(*map(self.play, requests))
        if self.needs.step_rewards:
            await self._verify_steps([rollout for rollout in rollouts if rollout.judged], max_tokens)
        for rollout in rollouts if teacher else ():
            rollout.extras[TeacherPrompt] = teacher
        return rollouts

    async def _until_correct(self, requests: Sequence[Request]) -> list[Rollout]:
        """The sampler batches each try with those of the step's other problems."""
        rollouts: list[Rollout] = []
        for request in requests:
            rollouts.append(await self.play(request))
            if rollouts[-1].verdict.correct:
                break
        return rollouts

    async def _verify_steps(self, rollouts: Sequence[Rollout], max_tokens: int) -> None:
        """Verifies each distinct prediction of the group once, and no final answer again."""
        predicted = [self._predicted_answers(rollout, max_tokens) for rollout in rollouts]
        verdicts = {rollout.tokens: rollout.verdict for rollout in rollouts}
        new = list(dict.fromkeys(answer for answers in predicted for answer in answers if answer not in verdicts))
        verdicts |= zip(new, await asyncio.gather(*map(self.judge, new)), strict=True)
        for rollout, answers in zip(rollouts, predicted, strict=True):
            rollout.extras[StepRewards] = StepRewards(tuple(verdicts[answer].score for answer in answers))
            if error := next(filter(None, (verdicts[answer].error for answer in answers)), None):
                rollout.verdict = Verdict.broken(f"On an unfinished prediction: {error}")

    def _predicted_answers(self, rollout: Rollout, max_tokens: int) -> list[Tokens]:
        """Each cut as a final answer is: at the length limit, and after its first stop token."""
        limit, stops = rollout.extra(Denoising).body_start + max_tokens, self.codec.stop_tokens
        return [
            filled[: next((place + 1 for place, token in enumerate(filled[:limit]) if token in stops), limit)]
            for filled in rollout.extra(Predictions).filled
        ]

    def _teacher_prompt(self, template: str, max_tokens: int) -> TeacherPrompt:
        problem = self.problem
        where = f"objective.estimator.teacher_prompt, on problem {problem.id} of {problem.domain}"
        row = {**problem.row, "solution": problem.solution}
        if missing := [field for field in sorted(prompts.fields_in(template) - {"question"}) if row.get(field) is None]:
            raise EtudeError(f"{where}: it has no {missing[0]}. Remove {{{missing[0]}}}, or use rows that have one.")
        tokens = self.codec.encode_prompt(prompts.fill(template, problem.prompt, row))
        if len(tokens) + max_tokens > self.codec.context:
            raise EtudeError(f"{where}: {len(tokens)} tokens leave no room for the canvas. Shorten it, or max_tokens.")
        return TeacherPrompt(tokens)
