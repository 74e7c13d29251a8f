"""An episode as token ids: how a model writes and reads its turns, and how they are recorded in segments."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from etude.core.blocks import Denoising
from etude.core.environment import Call, Environment, Message, Reply
from etude.core.errors import EtudeError
from etude.core.protocols import ChatRenderer, Generation, Request, Sampler
from etude.core.randomness import derive_seed
from etude.core.records import Completion, Finish, Prompt, Rollout, Segment, Tokens, Verdict
from etude.core.replay import Routes, Supports
from etude.data.messages import messages_of, with_suffix
from etude.envs.tools import Tools
from etude.rollout.episode import Turn, clipped
from etude.rollout.tool_formats import FORMATS, Plain, ResponseTemplate, ToolFormat, WrittenFormat, reply_of
from etude.tasks.prompts import begun_reply


def add_turn(segments: list[Segment], context: Tokens, generation: Generation) -> None:
    """Records in a rollout's `segments` that the policy answered `context` with `generation`.

    The turn extends the last segment if `context` starts with all of that segment's ids. Otherwise it starts a new
    one, as does every canvas of a diffusion model.
    """
    last = segments[-1] if segments else Segment(())
    held, extras = last.prompt + last.tokens, dict(generation.extras)
    extends = bool(segments) and Denoising not in extras and context[: len(held)] == held
    if Routes in extras:
        earlier = last.extras.get(Routes, Routes())
        join = earlier.extended if extends else earlier.completed
        extras[Routes] = join(extras[Routes], len(context) + len(generation.tokens))
    if not extends:
        segments.append(last := Segment(context))
    if Supports in last.extras:
        extras[Supports] = Supports(last.extras[Supports].each + extras[Supports].each)

    given = context[len(last.prompt) + len(last.tokens) :]
    is_sampled = [False] * len(given) + [True] * len(generation.tokens)
    last.tokens += given + generation.tokens
    last.sampled = [*last.sampled, *is_sampled]
    last.trained = [*last.trained, *is_sampled]
    last.logprobs = [*last.logprobs, *[0.0] * len(given), *generation.logprobs]
    last.versions = [*last.versions, *list(generation.versions[:1]) * len(given), *generation.versions]
    last.finish = generation.finish
    last.extras |= extras


class EpisodeFormat:
    """How one model writes and reads an episode in one environment, or a single reply in none."""

    def __init__(self, renderer: ChatRenderer, environment: Environment | None = None) -> None:
        tools, self.limits = (Tools(environment).offered(), environment.limits) if environment else ([], None)
        self.renderer, self._described = renderer, tools if renderer.describes_tools else ()
        self._runs_calls = bool(tools and self.limits)
        if self.limits and self.limits.turns > 1:
            renderer.check_turns()
        if renderer.tool_format == "response_template":
            self.format: ToolFormat = ResponseTemplate(tools, renderer.parse_response)
        elif renderer.tool_format == "plain" and not self._runs_calls and renderer.has_own_calls:
            self.format = ToolFormat(tools)  # no call has to be read, so the model can keep to its own
        else:
            self.format = FORMATS[renderer.tool_format](tools)

    def opening(self, prompt: Prompt) -> Tokens:
        """The ids of the first turn's context, with the tools described."""
        messages = messages_of(prompt)
        if isinstance(self.format, Plain):
            return self.renderer.encode_prompt(in_plain_format(messages, self.format, bool(self._described)))
        return self.renderer.encode_prompt(messages, tools=self._described)

    def read(self, text: Completion) -> Reply:
        return self.format.read(text) if self._runs_calls else Reply(text)

    def write(self, message: Message, begun: str = "", *, is_last: bool = True) -> Tokens:
        """The ids that the model would sample to give this reply, of which the prompt already holds `begun`."""
        reply = reply_of(message)
        if isinstance(self.format, WrittenFormat):
            message = {**message, "content": self.format.write(reply), "tool_calls": None}
        [message] = messages_of([message])
        text = message["content"].removeprefix(begun) if begun else self.renderer.as_written(message)
        if "tool_calls" in message and self.format.tools and self.renderer.tool_format != "plain":
            names = [call.name for call in reply.calls]
            if all(names) and names != [call.name for call in self.format.read(text).calls]:
                raise EtudeError(
                    f"The model's chat template does not write the calls of {', '.join(names):.200} so that the format "
                    f"{self.renderer.tool_format} reads them all back. Set model.tool_format=plain."
                )
        return self.renderer.encode_answer(text, reply.calls if self.format.is_native else (), is_last=is_last)

    def extend(self, tokens: Tokens, calls: Sequence[Call], observations: Sequence[Message]) -> Tokens:
        if self.format.is_native:
            return self.renderer.extend(tokens, calls, observations)
        return self.renderer.extend(tokens, (), [as_one_message(observations)])

    def worked(self, transcript: Sequence[Message], begun: str = "") -> tuple[Tokens, list[bool], str]:
        """The episode's ids had the policy written these replies, which ids are the replies', and their text."""
        tokens: Tokens = ()
        is_own: list[bool] = []
        calls: Sequence[Call] = ()
        texts, observations = [], []
        last = max((place for place, own in enumerate(transcript) if own["role"] == "assistant"), default=0)
        if last:
            self.renderer.check_turns()
        for place, message in enumerate(transcript):
            if message["role"] != "assistant":
                content = message["content"]
                observations.append(
                    {**message, "content": clipped(content, self.limits.observation) if self.limits else content}
                )
                continue
            if bool(tokens) != bool(observations):
                raise EtudeError("A transcript starts with a reply, and has a result or a message between any two.")
            if observations:
                tokens, observations, begun = self.extend(tokens, calls, observations), [], ""
            own, calls = self.write(message, begun, is_last=place == last), reply_of(message).calls
            texts.append(begun + self.renderer.decode(own))
            is_own += [False] * (len(tokens) - len(is_own)) + [True] * len(own)
            tokens += own
        return tokens, is_own, "\n".join(texts)

    def before(self, tokens: Tokens, prompt: Tokens, begun: str) -> str:
        """The start of the reply that the prompt already held, with any space needed before the text of `tokens`."""
        if not begun:
            return ""
        # Some tokenizers drop a text's first space, which here parts two words.
        last, joined = self.renderer.decode(prompt[-1:]), self.renderer.decode(prompt[-1:] + tokens[:1])
        return begun + " " * (joined == f"{last} {self.renderer.decode(tokens[:1])}")


class TokenConversation:
    """A `Conversation` that samples token ids. Sampled ids are decoded only to find calls, and never encoded again."""

    def __init__(
        self,
        episode_format: EpisodeFormat,
        sampler: Sampler,
        first: Request,
        answer: Callable[[Tokens], tuple[str, Tokens]],
        prompt: Prompt = "",
    ) -> None:
        """`answer` gives what the environment is shown of a reply's ids. `first` holds the ids of `prompt`."""
        self._episode_format, self._sampler, self._answer = episode_format, sampler, answer
        self._prompt, self._begun = prompt, begun_reply(prompt)
        self._first = replace(first, episode=first.seed) if episode_format.limits else first
        self._seeds = itertools.chain([first.seed], (derive_seed(first.seed, "turn", n) for n in itertools.count(1)))
        self._calls: Sequence[Call] = ()
        self._texts: list[str] = []
        self._segments: list[Segment] = []
        self._passes = 0

    def extend_prompt(self, suffix: str) -> None:
        prompt = with_suffix(self._prompt, suffix)
        self._first, self._begun = (
            replace(self._first, prompt=self._episode_format.opening(prompt)),
            begun_reply(prompt),
        )

    async def reply_to(self, observations: Sequence[Message]) -> Turn | None:
        episode_format, tokens = self._episode_format, self._segments[-1].tokens if self._segments else ()
        if observations:
            tokens = episode_format.extend(tokens, self._calls, observations)
        prompt = self._first.prompt + tokens
        if len(prompt) >= episode_format.renderer.context:
            return None
        generation = await self._sampler.sample(replace(self._first, prompt=prompt, seed=next(self._seeds)))
        add_turn(self._segments, prompt, generation)
        self._passes += generation.passes

        before, self._begun = episode_format.before(generation.tokens, prompt, self._begun), ""
        self._texts.append(before + episode_format.renderer.decode(generation.tokens))
        text, shown = self._answer(generation.tokens)
        ended, in_reasoning = not generation.finish.truncated, episode_format.renderer.opens_reasoning(prompt)
        text = Completion(before + text, ended=ended, starts_in_reasoning=in_reasoning)
        reply = episode_format.read(text)
        self._calls = reply.calls
        return Turn(text, reply, generation.finish, shown)

    def close(self, finish: Finish, verdict: Verdict) -> Rollout:
        if self._first.episode is not None:
            self._sampler.forget(self._first.episode)
        segments = self._segments or [Segment(self._first.prompt)]
        return Rollout(segments, finish, "\n".join(self._texts), verdict, self._passes)


def in_plain_format(messages: Sequence[Message], plain: Plain, with_instructions: bool) -> list[Message]:
    """A prompt with its calls as fenced blocks and their results as the user's."""
    written: list[Message] = []
    for is_reply, group in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        if is_reply:
            written += ({**own, "content": plain.write(reply_of(own)), "tool_calls": None} for own in run)
        else:
            written += [as_one_message(run)] if any(own["role"] == "tool" for own in run) else run
    first, *rest = messages_of(written)
    if not with_instructions:
        return [first, *rest]
    # In the system message if there is one, since not every template takes one. Otherwise before the question.
    parts = [first["content"], plain.instructions()]
    return [{**first, "content": "\n\n".join(parts if first["role"] == "system" else parts[::-1])}, *rest]


def as_one_message(observations: Sequence[Message]) -> Message:
    """One user message, for templates without a role for tools, many of which insist that roles alternate."""
    return {"role": "user", "content": "\n".join(message["content"] for message in observations)}
