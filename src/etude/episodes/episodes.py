"""From a problem to its rollouts: played by the model, or given as a worked example."""

import asyncio
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etude.blocks.planner import Choice, Occasion, Planner
from etude.core.blocks import BlockPlan, Denoising
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.needs import NO_NEEDS, Needs, TeacherPrompt
from etude.core.protocols import Codec, Request, Sampler
from etude.core.randomness import derive_seed, stream
from etude.core.records import Completion, Finish, Problem, Rollout, Tokens, Verdict
from etude.core.threads import to_thread
from etude.episodes.dialogue import Dialect, Dialogue
from etude.episodes.supplies import reward_steps, teacher_prompt, until_correct
from etude.episodes.turns import Arena, judge_group
from etude.tasks.prompts import begun_reply, messages_of
from etude.tasks.task import UNTRAINED, EpisodeResult, Task, TrainerState


@dataclass(frozen=True)
class Episodes:
    task: Task
    codec: Codec
    sampler: Sampler
    planner: Planner
    own_blocks: BlockPlan | None
    """A diffusion model's own, for where the schedule gives none. None for an autoregressive model."""
    arena: Arena = field(default_factory=Arena)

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
        dialect, asked = self._dialect(problem), replace(problem, prompt=self.planner.instruct(problem.prompt))
        prompt = dialect.opening(asked.prompt)
        if len(prompt) >= self.codec.context:
            return [_too_long() for _ in seeds]
        choices = self.planner.plan(Occasion(problem, prompt, decoding.max_tokens, len(seeds), draw))
        if needs.until_correct:  # a try is followed only if it failed, so no plan may always come first
            choices = [choices[place] for place in stream(seeds[0], "tries").permutation(len(choices))]
        requests = [
            Request(prompt, decoding, derive_seed(seed, "turn", 0), choice.plan, needs)
            for seed, choice in zip(seeds, choices, strict=True)
        ]
        # Before any sampling, since it may be refused.
        teacher = needs.teacher_prompt and teacher_prompt(asked, needs.teacher_prompt, self.codec, decoding.max_tokens)
        play = functools.partial(self._play_group, problem, dialect, state)
        rollouts = await (until_correct(play([one]) for one in requests) if needs.until_correct else play(requests))
        if needs.step_rewards:
            await reward_steps(
                rollouts, functools.partial(self._judge, problem, prompt, state), self.codec, decoding.max_tokens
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
        dialect, asked = self._dialect(problem), messages_of(self.planner.instruct(problem.prompt))
        if not self.own_blocks and (count := self.task.worked_messages(problem)):  # a canvas holds one reply
            asked, transcript = asked[:-count], [*asked[-count:], *transcript]
        prompt = dialect.opening(asked)
        if len(prompt) >= self.codec.context:
            return _too_long()
        answer, is_own, text = dialect.worked(transcript, begun_reply(asked))
        room, limit = self.codec.context - len(prompt), Finish.CONTEXT_FULL
        extras: dict[type, Any] = {}
        if self.own_blocks:
            plan = self.planner.plan(Occasion(problem, prompt, decoding.max_tokens, 1, draw))[0].plan or self.own_blocks
            answer, length = plan.opening + answer, len(plan.opening) + decoding.max_tokens
            is_own = [True] * len(answer)
            if length <= room:
                room, limit = length, Finish.MAX_TOKENS
            extras[Denoising] = Denoising.given(self.codec.pad(answer[:room], room), plan)
        tokens = answer[:room]
        return Rollout(
            prompt,
            tokens,
            sampled=[False] * len(tokens),
            trained=is_own[:room],
            logprobs=[0.0] * len(tokens),
            versions=[0] * len(tokens),
            finish=Finish.STOP if tokens == answer else limit,
            text=text,
            verdict=Verdict.of(True),
            extras=extras,
        )

    async def _play_group(
        self, problem: Problem, dialect: Dialect, state: TrainerState, requests: Sequence[Request]
    ) -> list[Rollout]:
        rollouts = await asyncio.gather(*(self._play(problem, dialect, request) for request in requests))
        await judge_group(self.task, problem, rollouts, state)
        return rollouts

    async def _play(self, problem: Problem, dialect: Dialect, request: Request) -> Rollout:
        dialogue = Dialogue(dialect, self.sampler, request, self.planner.answer, problem.prompt)
        rollout = await self.arena.play(self.task.environment(problem), dialogue)
        if limits := dialect.limits:
            rollout.budget = min(limits.turns * request.decoding.max_tokens, self.codec.context - len(rollout.prompt))
        return rollout

    async def _judge(self, problem: Problem, prompt: Tokens, state: TrainerState, tokens: Tokens) -> Verdict:
        text, shown = self.planner.answer(tokens)
        ended, in_reasoning = tokens[-1] in self.codec.stop_tokens, self.codec.opens_reasoning(prompt)
        text = Completion(begun_reply(problem.prompt) + text, ended=ended, starts_in_reasoning=in_reasoning)
        verdict = await to_thread(self.task.judge_reply, problem, text, shown)
        return (await self.task.judge_group(problem, [EpisodeResult(text, shown, verdict)], state))[0]

    def _dialect(self, problem: Problem) -> Dialect:
        environment = self.task.environment(problem)
        if self.own_blocks and environment.limits:
            raise EtudeError(f"The task {self.task.name} takes several turns, which a diffusion model cannot play.")
        return Dialect(self.codec, environment)


def _too_long() -> Rollout:
    return Rollout((), (), (), (), (), (), Finish.PROMPT_TOO_LONG, "", Verdict.of(False))
