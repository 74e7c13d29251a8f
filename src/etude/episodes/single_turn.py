"""Episodes of one turn: a prompt, a completion, a verdict."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan, Denoising
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Codec, Request, Sampler
from etude.core.randomness import derive_seed
from etude.core.records import Finish, Problem, Rollout, Tokens, Verdict
from etude.tasks.task import Task


@dataclass(frozen=True)
class Episodes:
    task: Task
    codec: Codec
    sampler: Sampler
    blocks: Schedule
    own_blocks: BlockPlan | None
    """A diffusion model's own, for where the schedule gives none. None for an autoregressive model."""

    async def attempt(self, problem: Problem, decoding: Decoding, seeds: Sequence[int]) -> list[Rollout]:
        """A sampled and judged rollout for each seed."""
        prompt = self.codec.encode_prompt(problem.prompt)
        if len(prompt) >= self.codec.context:
            return [_too_long(prompt) for _ in seeds]
        requests = (
            Request(prompt, decoding, derive_seed(seed, "turn", 0), self.blocks.plan(problem, sample))
            for sample, seed in enumerate(seeds)
        )
        return await asyncio.gather(*(self._play(problem, request) for request in requests))

    def demonstrate(self, problem: Problem, decoding: Decoding) -> Rollout:
        """The problem's worked solution as a rollout: trained on, though not sampled."""
        if problem.solution is None:
            raise EtudeError(f"Problem {problem.id} of {problem.domain} has no worked solution to train on.")
        prompt, answer = self.codec.encode_prompt(problem.prompt), self.codec.encode_answer(problem.solution)
        if len(prompt) >= self.codec.context:
            return _too_long(prompt)
        room, limit = self.codec.context - len(prompt), Finish.CONTEXT_FULL
        extras: dict[type, Any] = {}
        if self.own_blocks:
            if decoding.max_tokens <= room:
                room, limit = decoding.max_tokens, Finish.MAX_TOKENS
            plan = self.blocks.plan(problem, 0) or self.own_blocks
            extras[Denoising] = Denoising.given(self.codec.pad(answer[:room], room), plan)
        tokens = answer[:room]
        return Rollout(
            prompt,
            tokens,
            sampled=[False] * len(tokens),
            trained=[True] * len(tokens),
            logprobs=[0.0] * len(tokens),
            versions=[0] * len(tokens),
            finish=Finish.STOP if tokens == answer else limit,
            text=problem.solution,
            verdict=Verdict.of(True),
            extras=extras,
        )

    async def _play(self, problem: Problem, request: Request) -> Rollout:
        generation = await self.sampler.sample(request)
        text = self.codec.decode(generation.tokens)
        verdict = await asyncio.to_thread(self.task.judge, problem, text, generation.tokens)
        return Rollout(
            request.prompt,
            generation.tokens,
            sampled=[True] * len(generation.tokens),
            trained=[True] * len(generation.tokens),
            logprobs=generation.logprobs,
            versions=generation.versions,
            finish=generation.finish,
            text=text,
            verdict=verdict,
            passes=generation.passes,
            extras=generation.extras,
        )


def _too_long(prompt: Tokens) -> Rollout:
    return Rollout(prompt, (), (), (), (), (), Finish.PROMPT_TOO_LONG, "", Verdict.of(False))
