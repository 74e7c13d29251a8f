"""Episodes of one turn: a prompt, a completion, a verdict."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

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

    async def attempt(self, problem: Problem, decoding: Decoding, seeds: Sequence[int]) -> list[Rollout]:
        """A sampled and judged rollout for each seed."""
        prompt = self.codec.encode_prompt(problem.prompt)
        if len(prompt) >= self.codec.context:
            return [_too_long(prompt) for _ in seeds]
        return await asyncio.gather(*(self._play(problem, prompt, decoding, seed) for seed in seeds))

    def demonstrate(self, problem: Problem) -> Rollout:
        """The problem's worked solution as a rollout: trained on, though not sampled."""
        if problem.solution is None:
            raise EtudeError(f"Problem {problem.id} of {problem.domain} has no worked solution to train on.")
        prompt, answer = self.codec.encode_prompt(problem.prompt), self.codec.encode_answer(problem.solution)
        if len(prompt) >= self.codec.context:
            return _too_long(prompt)
        tokens = answer[: self.codec.context - len(prompt)]
        return Rollout(
            prompt,
            tokens,
            sampled=[False] * len(tokens),
            trained=[True] * len(tokens),
            logprobs=[0.0] * len(tokens),
            versions=[0] * len(tokens),
            finish=Finish.STOP if tokens == answer else Finish.CONTEXT_FULL,
            text=problem.solution,
            verdict=Verdict.of(True),
        )

    async def _play(self, problem: Problem, prompt: Tokens, decoding: Decoding, seed: int) -> Rollout:
        generation = await self.sampler.sample(Request(prompt, decoding, derive_seed(seed, "turn", 0)))
        text = self.codec.decode(generation.tokens)
        verdict = await asyncio.to_thread(self.task.judge, problem, text, generation.tokens)
        return Rollout(
            prompt,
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
