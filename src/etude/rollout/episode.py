"""The episode loop: a reply, its calls, what they give back, and at the end a verdict."""

import asyncio
import contextlib
import functools
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from etude.core.environment import (
    Call,
    Environment,
    EpisodeResult,
    Limits,
    Message,
    Observation,
    Reply,
    Tool,
    ToolUse,
    TrainerState,
    Transcript,
)
from etude.core.errors import EtudeError, suggest
from etude.core.records import Finish, Problem, Rollout, Tokens, Verdict, with_metrics
from etude.envs.tools import Tools
from etude.rollout.tool_formats import UNREADABLE
from etude.rollout.tool_watch import BrokenToolError, ToolWatch
from etude.tasks.task import Task

# Decides which episodes are open, and when each may speak.


class EpisodeSlots:
    """Shared by the episodes that have the same limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tickets = itertools.count()
        self._unfinished = 0
        self._ready: dict[int, asyncio.Event] = {}

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Holds one of the `at_once` places. It gives what to await before each reply."""
        if not self._unfinished:
            self._places = asyncio.Semaphore(self._limits.at_once)  # anew, since the event loop may be another
        ticket = next(self._tickets)
        self._unfinished += 1
        try:
            async with self._places:
                yield functools.partial(self._await_round, ticket)
        finally:
            self._unfinished -= 1
            self._ready.pop(ticket, None)
            self._start_round_if_full()

    async def _await_round(self, ticket: int) -> None:
        if self._limits.lockstep:
            started = self._ready[ticket] = asyncio.Event()
            asyncio.get_running_loop().call_soon(self._start_round_if_full)  # by then, the others have been counted
            await started.wait()

    def _start_round_if_full(self) -> None:
        if len(self._ready) >= min(self._unfinished, self._limits.at_once):
            for ticket in sorted(self._ready):
                self._ready.pop(ticket).set()


# The episode loop: a reply, its calls, what they give back, and at the end a verdict.
#
# A single turn is an episode whose environment has no tools and ends at the first reply.

_ONE_TURN = Limits(turns=1, seconds=None)


@dataclass(frozen=True, slots=True)
class Turn:
    text: str
    """As written, calls and all."""
    reply: Reply
    finish: Finish
    tokens: Tokens = ()


class Conversation(Protocol):
    """The policy's side of one episode. It remembers the conversation."""

    def extend_prompt(self, suffix: str) -> None:
        """Adds to the prompt's last message, before the first reply."""

    async def reply_to(self, observations: Sequence[Message]) -> Turn | None:
        """The reply to these, or None if they leave no room for one."""

    def close(self, finish: Finish, verdict: Verdict) -> Rollout:
        """Lets go of what was kept for the next turn, and gives the record of all of them."""


@dataclass
class EpisodeRunner:
    """Plays episodes, as many at once as their limits allow."""

    _slots: dict[Limits, EpisodeSlots] = field(default_factory=dict)
    _watch: ToolWatch = field(default_factory=ToolWatch)

    async def play(self, environment: Environment, conversation: Conversation) -> Rollout:
        limits = environment.limits
        episode = _Episode(environment, conversation, limits or _ONE_TURN, self._watch)
        place = self._slots.setdefault(limits, EpisodeSlots(limits)).place() if limits else contextlib.nullcontext()
        finish, verdict = Finish.CRASHED, Verdict.broken("The episode was abandoned.")
        try:
            async with place as await_round:
                finish, verdict = await episode.run(await_round)
        finally:
            rollout = conversation.close(finish, verdict)
        if episode.reward:
            rollout.shaping["turns"] = episode.reward
        if limits:
            if verdict.error is not None and limits.crash_is_failure:
                episode.artefacts["crash"] = verdict.error
                rollout.finish, verdict = Finish.CRASHED, Verdict.of(False)
            rollout.verdict = replace(verdict, metrics=with_metrics({"turns": len(episode.steps)}, verdict.metrics))
            rollout.extras[Transcript] = Transcript(episode.messages, episode.artefacts, episode.uses, episode.suffix)
        if rollout.judged and rollout.finish not in (Finish.TIMEOUT, Finish.CRASHED):
            tokens, messages = (rollout.tokens, episode.messages) if limits else (episode.last.tokens, ())
            rollout.extras[EpisodeResult] = EpisodeResult(
                episode.last.text,
                tokens,
                rollout.verdict,
                messages,
                environment.has_answer,
                environment.for_rewards(),
                episode.suffix,
            )
        return rollout


async def judge_group(task: Task, problem: Problem, rollouts: Sequence[Rollout], state: TrainerState) -> None:
    """Gives a group's rollouts their final verdicts. Those that were not graded keep theirs."""
    graded = [rollout for rollout in rollouts if EpisodeResult in rollout.extras]
    verdicts = await task.judge_group(problem, [rollout.extras.pop(EpisodeResult) for rollout in graded], state)
    for rollout, verdict in zip(graded, verdicts, strict=True):
        rollout.verdict = verdict


class _ConversationError(Exception):
    """Carries a fault of the model or its sampler past the handling of the environment's."""


class _Episode:
    def __init__(self, environment: Environment, conversation: Conversation, limits: Limits, watch: ToolWatch) -> None:
        self._environment, self._conversation, self._limits = environment, conversation, limits
        self._tools, self._watch = Tools(environment), watch
        self.uses: dict[str, ToolUse] = {}
        self.suffix = ""
        self.last = Turn("", Reply(""), Finish.STOP)
        self.steps: list[tuple[Call | str, Observation]] = []
        self.messages: list[Message] = []
        self.artefacts: dict[str, str] = {}

    @property
    def reward(self) -> float:
        return sum(observation.reward for _, observation in self.steps)

    async def run(self, await_round: Callable[[], Awaitable[None]] | None) -> tuple[Finish, Verdict]:
        try:
            async with self._environment:
                finish, verdict = await self._play_and_grade(await_round)
            self.artefacts |= self._environment.artefacts()
        except _ConversationError as error:
            raise error.args[0] from None
        except BrokenToolError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, EtudeError) else f"{type(error).__name__}: {error}"
            return Finish.CRASHED, Verdict.broken(cause)
        return finish, verdict

    async def _play_and_grade(self, await_round: Callable[[], Awaitable[None]] | None) -> tuple[Finish, Verdict]:
        try:
            async with asyncio.timeout(self._limits.seconds) as deadline:
                finish = await self._converse(await_round)
        except TimeoutError:
            if not deadline.expired():
                raise
            return Finish.TIMEOUT, Verdict.of(False)
        if finish is Finish.PROMPT_TOO_LONG:
            return finish, Verdict.of(False)
        verdict = await self._environment.grade(self.last.text, self.last.tokens)
        if not isinstance(verdict, Verdict) or not math.isfinite(verdict.score):
            raise EtudeError(f"The environment's `grade` must give a Verdict with a finite score, not {verdict!r:.80}.")
        return finish, verdict

    async def _converse(self, await_round: Callable[[], Awaitable[None]] | None) -> Finish:
        told: list[Message] = []
        self.suffix = self._environment.prompt_suffix()
        if self.suffix:
            self._conversation.extend_prompt(self.suffix)
        while True:
            if await_round:
                await await_round()
            try:
                turn = await self._conversation.reply_to(told)
            except Exception as error:
                raise _ConversationError(error) from error
            if turn is None:
                return Finish.CONTEXT_FULL if told else Finish.PROMPT_TOO_LONG
            self.last, told = turn, []
            self.messages.append(turn.reply.message())
            actions: Sequence[Call | str] = turn.reply.calls or [turn.text]
            for action in actions:
                observation = await self._act(action)
                self.steps.append((action, observation))
                if observation.ends:
                    return turn.finish
                role = {"role": "tool", "name": action.name} if isinstance(action, Call) else {"role": "user"}
                told.append({**role, "content": observation.text})
                self.messages.append(told[-1])
                if len(self.steps) >= self._limits.turns:
                    return turn.finish if turn.finish is Finish.CONTEXT_FULL else Finish.MAX_TURNS
                if self._limits.stop_loops and is_stuck(self.steps):
                    return Finish.LOOP

    async def _act(self, action: Call | str) -> Observation:
        tools = {tool.name: tool for tool in self._tools.offered()}
        if isinstance(action, str):
            observation = await self._environment.respond(action)
        elif action == UNREADABLE:
            observation = Observation("That tool call is malformed or unfinished, so nothing ran.", failed=True)
        elif action.name not in tools:
            name = action.name[:80]
            observation = Observation(f"There is no tool '{name}'. {suggest(name, tools)}", failed=True)
        else:
            return await self._call(tools[action.name], action)
        return self._checked(observation)

    async def _call(self, tool: Tool, call: Call) -> Observation:
        use = self.uses.setdefault(tool.name, ToolUse())
        use.calls += 1
        use.failures += 1  # until it has worked, so that a call that hangs or crashes counts too
        observation = self._checked(await self._tools.call(call, self._limits.seconds))
        use.failures -= not observation.failed
        if observation.raised:
            use.errors.append(observation.text)
        self._watch.observe(tool, call, observation)
        return replace(observation, raised=None)  # Its traceback holds all the tool's variables.

    def _checked(self, observation: object) -> Observation:
        if not isinstance(observation, Observation) or not math.isfinite(observation.reward):
            raise EtudeError(f"The environment must give an Observation with a finite reward, not {observation!r:.80}.")
        return replace(observation, text=clipped(observation.text, self._limits.observation))


def clipped(text: str, limit: int) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}\n[... the middle is left out ...]\n{text[-half:]}"


def is_stuck(steps: Sequence[tuple[Call | str, Observation]]) -> bool:
    """OpenHands' four rules: one step four times, one failing call or one message three, two steps in turn for six."""
    action, three = steps[-1][0], steps[-3:]
    is_repeated = [own for own, _ in three] == [action] * 3
    return (
        list(steps[-4:]) == [steps[-1]] * 4
        or (is_repeated and (isinstance(action, str) or all(observation.failed for _, observation in three)))
        or (len(steps) >= 6 and list(steps[-6:]) == list(steps[-2:]) * 3)
    )
