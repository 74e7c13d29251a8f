"""An episode as one list of token ids that only grows, so that each reply is scored where it was sampled."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from etude.core.environment import Call, Environment, Message, Reply
from etude.core.errors import EtudeError
from etude.core.protocols import Codec, Request, Sampler
from etude.core.randomness import derive_seed
from etude.core.records import Completion, Finish, Prompt, Rollout, Tokens, Verdict
from etude.core.routing import Routes
from etude.core.supports import Supports
from etude.episodes.tool_formats import FORMATS, Plain, json_call
from etude.episodes.turns import Speech, clipped
from etude.tasks.prompts import messages_of


class Dialect:
    """How one model writes and reads an episode in one environment."""

    def __init__(self, codec: Codec, environment: Environment) -> None:
        self.codec, self.limits = codec, environment.limits
        self.format = FORMATS[codec.tool_format](environment.tools)
        self._described = environment.tools if codec.describes_tools else ()

    def opening(self, prompt: Prompt) -> Tokens:
        if self._described and isinstance(self.format, Plain):
            return self.codec.encode_prompt(with_instructions(prompt, self.format.instructions()))
        return self.codec.encode_prompt(prompt, tools=self._described)

    def extend(self, tokens: Tokens, calls: Sequence[Call], observations: Sequence[Message]) -> Tokens:
        if self.format.is_native:
            return self.codec.extend(tokens, calls, observations)
        return self.codec.extend(tokens, (), [as_one_message(observations)])

    def worked(self, transcript: Sequence[Message]) -> tuple[Tokens, list[bool], str]:
        """The episode's ids had the policy written these replies, which ids are the replies', and their text."""
        tokens: Tokens = ()
        is_own: list[bool] = []
        texts, reply, told = [], Reply(""), []
        for message in transcript:
            if message["role"] != "assistant":
                content = message["content"]
                told.append(
                    {**message, "content": clipped(content, self.limits.observation) if self.limits else content}
                )
                continue
            if bool(tokens) != bool(told):
                raise EtudeError("A transcript starts with a reply, and has a result or a message between any two.")
            if told:
                tokens, told = self.extend(tokens, reply.calls, told), []
            functions = (call["function"] for call in message.get("tool_calls") or ())
            reply = Reply(message.get("content") or "", [json_call(f["name"], f["arguments"]) for f in functions])
            texts.append(self.format.write(reply))
            own = self.codec.encode_answer(texts[-1])
            is_own += [False] * (len(tokens) - len(is_own)) + [True] * len(own)
            tokens += own
        return tokens, is_own, "\n".join(texts)


class Dialogue:
    """A `Speaker` that samples token ids. Sampled ids are decoded only to find calls, and never encoded again."""

    def __init__(
        self, dialect: Dialect, sampler: Sampler, first: Request, answer: Callable[[Tokens], tuple[str, Tokens]]
    ) -> None:
        """`answer` gives what the environment is shown of a reply's ids."""
        self._dialect, self._sampler, self._answer = dialect, sampler, answer
        self._first = replace(first, episode=first.seed) if dialect.limits else first
        self._seeds = itertools.chain([first.seed], (derive_seed(first.seed, "turn", n) for n in itertools.count(1)))
        self._calls: Sequence[Call] = ()
        self._texts: list[str] = []
        self._tokens: Tokens = ()
        self._sampled: list[bool] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._passes = 0
        self._extras: dict[type, object] = {}

    async def speak(self, observations: Sequence[Message]) -> Speech | None:
        dialect, tokens = self._dialect, self._tokens
        if observations:
            tokens = dialect.extend(tokens, self._calls, observations)
        prompt = self._first.prompt + tokens
        if len(prompt) >= dialect.codec.context:
            return None
        generation = await self._sampler.sample(replace(self._first, prompt=prompt, seed=next(self._seeds)))

        given = len(tokens) - len(self._tokens)
        self._tokens = tokens + generation.tokens
        self._sampled += [False] * given + [True] * len(generation.tokens)
        self._logprobs += [0.0] * given + list(generation.logprobs)
        self._versions += list(generation.versions[:1]) * given + list(generation.versions)
        self._passes += generation.passes
        routes, supports = self._extras.get(Routes), self._extras.get(Supports)
        self._extras |= generation.extras
        if isinstance(supports, Supports):
            self._extras[Supports] = Supports(supports.each + generation.extras[Supports].each)
        if isinstance(routes, Routes):
            self._extras[Routes] = routes.extended(generation.extras[Routes], len(prompt) + len(generation.tokens))
        self._texts.append(dialect.codec.decode(generation.tokens))
        text, shown = self._answer(generation.tokens)
        ended, in_reasoning = not generation.finish.truncated, dialect.codec.opens_reasoning(prompt)
        text = Completion(text, ended=ended, starts_in_reasoning=in_reasoning)
        reply = dialect.format.read(text)
        self._calls = reply.calls
        return Speech(text, reply, generation.finish, shown)

    def close(self, finish: Finish, verdict: Verdict) -> Rollout:
        if self._first.episode is not None:
            self._sampler.forget(self._first.episode)
        return Rollout(
            self._first.prompt,
            self._tokens,
            sampled=self._sampled,
            trained=list(self._sampled),
            logprobs=self._logprobs,
            versions=self._versions,
            finish=finish,
            text="\n".join(self._texts),
            verdict=verdict,
            passes=self._passes,
            extras=self._extras,
        )


def with_instructions(prompt: Prompt, instructions: str) -> list[Message]:
    """In the system message if there is one, since not every template takes one. Otherwise before the question."""
    first, *rest = messages_of(prompt)
    parts = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *rest]


def as_one_message(observations: Sequence[Message]) -> Message:
    """For templates without a role for tools, many of which insist that roles alternate."""
    return {"role": "user", "content": "\n".join(message["content"] for message in observations)}
