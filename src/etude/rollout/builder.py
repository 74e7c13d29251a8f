"""From a problem to its rollouts: played by the model, or given as a worked example."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etude.blocks.planner import Choice, Occasion, Planner
from etude.core.blocks import BlockPlan, Denoising
from etude.core.decoding import Decoding
from etude.core.environment import UNTRAINED, EpisodeResult, TrainerState
from etude.core.errors import EtudeError
from etude.core.needs import NO_NEEDS, Needs, Predictions, StepRewards, TeacherPrompt
from etude.core.protocols import ChatRenderer, Request, Sampler
from etude.core.randomness import derive_seed, stream
from etude.core.records import Completion, Finish, Problem, Rollout, Segment, Tokens, Verdict
from etude.core.threads import to_thread
from etude.data.messages import messages_of
from etude.rollout.conversation import EpisodeFormat, TokenConversation
from etude.rollout.episode import EpisodeRunner, judge_group
from etude.tasks import prompts
from etude.tasks.prompts import begun_reply
from etude.tasks.task import Task


@dataclass(frozen=True)
class RolloutBuilder:
    task: Task
    renderer: ChatRenderer
    sampler: Sampler
    planner: Planner
    own_blocks: BlockPlan | None
    """A diffusion model's own, for where the schedule gives none. None for an autoregressive model."""
    runner: EpisodeRunner = field(default_factory=EpisodeRunner)

    async def attempt(
        self,
        problem: Problem,
        decoding: Decoding,
        seeds: Sequence[int],
        draw: int | None = None,
        needs: Needs = NO_NEEDS,
        state: TrainerState = UNTRAINED,
    ) -> list[Rollout]:
        """A sampled and judged rollout for each seed. `draw` is the draw's id in training, and None in evaluation."""
        episode_format, asked = (
            self._episode_format(problem),
            replace(problem, prompt=self.planner.instruct(problem.prompt)),
        )
        prompt = episode_format.opening(asked.prompt)
        if len(prompt) >= self.renderer.context:
            return [_too_long() for _ in seeds]
        choices = self.planner.plan(Occasion(problem, prompt, decoding.max_tokens, len(seeds), draw))
        if needs.until_correct:  # a try is followed only if it failed, so no plan may always come first
            choices = [choices[place] for place in stream(seeds[0], "tries").permutation(len(choices))]
        requests = [
            Request(prompt, decoding, derive_seed(seed, "turn", 0), choice.plan, needs)
            for seed, choice in zip(seeds, choices, strict=True)
        ]
        # Before any sampling, since it may be refused.
        teacher = needs.teacher_prompt and teacher_prompt(
            asked, needs.teacher_prompt, self.renderer, decoding.max_tokens
        )
        play = functools.partial(self._play_group, problem, episode_format, state)
        rollouts = await (until_correct(play([one]) for one in requests) if needs.until_correct else play(requests))
        if needs.step_rewards:
            await reward_steps(
                rollouts, functools.partial(self._judge, problem, prompt, state), self.renderer, decoding.max_tokens
            )
        if teacher:
            for rollout in rollouts:
                rollout.extras[TeacherPrompt] = teacher
        if draw is not None:
            for rollout, choice in zip(rollouts, choices, strict=False):
                rollout.extras[Choice] = choice
                self.planner.shape(rollout)
        return rollouts

    def demonstrate(self, problem: Problem, decoding: Decoding, draw: int = 0) -> Rollout:
        """The problem's worked solution as a rollout: trained on, though not sampled."""
        taught = (
            problem if problem.solution is None else replace(problem, solution=self.planner.teach(problem.solution))
        )
        if not (transcript := self.task.transcript(taught)):
            raise EtudeError(f"Problem {problem.id} of {problem.domain} has no worked solution to train on.")
        episode_format, asked = self._episode_format(problem), messages_of(self.planner.instruct(problem.prompt))
        if not self.own_blocks and (count := self.task.worked_messages(problem)):  # a canvas holds one reply
            asked, transcript = asked[:-count], [*asked[-count:], *transcript]
        prompt = episode_format.opening(asked)
        if len(prompt) >= self.renderer.context:
            return _too_long()
        answer, is_own, text = episode_format.worked(transcript, begun_reply(asked))
        room, limit = self.renderer.context - len(prompt), Finish.CONTEXT_FULL
        extras: dict[type, Any] = {}
        if self.own_blocks:
            plan = self.planner.plan(Occasion(problem, prompt, decoding.max_tokens, 1, draw))[0].plan or self.own_blocks
            answer, length = plan.opening + answer, len(plan.opening) + decoding.max_tokens
            is_own = [True] * len(answer)
            if length <= room:
                room, limit = length, Finish.MAX_TOKENS
            extras[Denoising] = Denoising.given(self.renderer.pad(answer[:room], room), plan)
        tokens = answer[:room]
        segment = Segment(
            prompt,
            tokens,
            sampled=[False] * len(tokens),
            trained=is_own[:room],
            logprobs=[0.0] * len(tokens),
            versions=[0] * len(tokens),
            finish=Finish.STOP if tokens == answer else limit,
            extras=extras,
        )
        return Rollout([segment], segment.finish, text, Verdict.of(True))

    async def _play_group(
        self, problem: Problem, episode_format: EpisodeFormat, state: TrainerState, requests: Sequence[Request]
    ) -> list[Rollout]:
        rollouts = await asyncio.gather(*(self._play(problem, episode_format, request) for request in requests))
        await judge_group(self.task, problem, rollouts, state)
        return rollouts

    async def _play(self, problem: Problem, episode_format: EpisodeFormat, request: Request) -> Rollout:
        dialogue = TokenConversation(episode_format, self.sampler, request, self.planner.answer, problem.prompt)
        rollout = await self.runner.play(self.task.environment(problem), dialogue)
        if limits := episode_format.limits:
            rollout.budget = min(
                limits.turns * request.decoding.max_tokens, self.renderer.context - len(rollout.prompt)
            )
        return rollout

    async def _judge(self, problem: Problem, prompt: Tokens, state: TrainerState, tokens: Tokens) -> Verdict:
        text, shown = self.planner.answer(tokens)
        ended, in_reasoning = tokens[-1] in self.renderer.stop_tokens, self.renderer.opens_reasoning(prompt)
        text = Completion(begun_reply(problem.prompt) + text, ended=ended, starts_in_reasoning=in_reasoning)
        verdict = await to_thread(self.task.judge_reply, problem, text, shown)
        return (await self.task.judge_group(problem, [EpisodeResult(text, shown, verdict)], state))[0]

    def _episode_format(self, problem: Problem) -> EpisodeFormat:
        environment = self.task.environment(problem)
        if self.own_blocks and environment.limits:
            raise EtudeError(f"The task {self.task.name} takes several turns, which a diffusion model cannot play.")
        return EpisodeFormat(self.renderer, environment)


def _too_long() -> Rollout:
    return Rollout([], Finish.PROMPT_TOO_LONG, "", Verdict.of(False))


# What an objective `Needs` of an episode beyond what the sampler records: retries, verifications, a second prompt.


async def until_correct(tries: Iterable[Awaitable[list[Rollout]]]) -> list[Rollout]:
    """The sampler batches each try with those of the step's other problems."""
    rollouts: list[Rollout] = []
    for attempt in tries:
        rollouts += await attempt
        if rollouts[-1].verdict.correct:
            break
    return rollouts


async def reward_steps(
    group: Sequence[Rollout], judge: Callable[[Tokens], Awaitable[Verdict]], renderer: ChatRenderer, max_tokens: int
) -> None:
    """Verifies each distinct prediction of the group once, and no final answer again."""
    rollouts = [rollout for rollout in group if rollout.judged]
    predicted = [_predicted_answers(rollout, renderer, max_tokens) for rollout in rollouts]
    verdicts = {rollout.tokens: rollout.verdict for rollout in rollouts}
    new = list(dict.fromkeys(answer for answers in predicted for answer in answers if answer not in verdicts))
    verdicts |= zip(new, await asyncio.gather(*map(judge, new)), strict=True)
    for rollout, answers in zip(rollouts, predicted, strict=True):
        rollout.segments[0].extras[StepRewards] = StepRewards(tuple(verdicts[answer].score for answer in answers))
        if error := next(filter(None, (verdicts[answer].error for answer in answers)), None):
            rollout.verdict = Verdict.broken(f"On an unfinished prediction: {error}")


def teacher_prompt(problem: Problem, template: str, renderer: ChatRenderer, max_tokens: int) -> TeacherPrompt:
    where = f"objective.estimator.teacher_prompt, on problem {problem.id} of {problem.domain}"
    row = {**problem.row, "solution": problem.solution}
    if missing := [field for field in sorted(prompts.fields_in(template) - {"question"}) if row.get(field) is None]:
        raise EtudeError(f"{where}: it has no {missing[0]}. Remove {{{missing[0]}}}, or use rows that have one.")
    tokens = renderer.encode_prompt(prompts.fill(template, problem.prompt, row))
    if len(tokens) + max_tokens > renderer.context:
        raise EtudeError(f"{where}: it leaves no room for the canvas. Shorten it, or max_tokens.")
    return TeacherPrompt(tokens)


def _predicted_answers(rollout: Rollout, renderer: ChatRenderer, max_tokens: int) -> list[Tokens]:
    """Each cut as a final answer is: at the length limit, and after its first stop token."""
    limit, stops = rollout.extra(Denoising).body_start + max_tokens, renderer.stop_tokens
    return [
        filled[: next((place + 1 for place, token in enumerate(filled[:limit]) if token in stops), limit)]
        for filled in rollout.extra(Predictions).filled
    ]
