"""The episode loop: the model replies, the environment answers its tool calls, and at the end grades it.

A single turn is an episode whose environment has no tools and ends at the first reply.
"""

import asyncio
import functools
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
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

_ONE_TURN = Limits(turns=1, seconds=None)


@dataclass(frozen=True, slots=True)
class Turn:
    text: str
    """As the model wrote it, tool calls included."""
    reply: Reply
    finish: Finish
    tokens: Tokens = ()


class Conversation(Protocol):
    """The model's side of one episode, which keeps its history: as token ids, or as messages for an endpoint."""

    def extend_prompt(self, suffix: str) -> None:
        """Adds to the prompt's last message, before the first reply."""

    async def reply_to(self, observations: Sequence[Message]) -> Turn | None:
        """The reply to these, or None if they leave no room for one."""

    def close(self, finish: Finish, verdict: Verdict) -> Rollout:
        """Frees what was cached for the next turn, and returns the rollout of all the turns."""


class EpisodeRunner:
    """Plays episodes on one event loop, as many at once as their limits allow."""

    def __init__(self) -> None:
        self._slots: dict[Limits, EpisodeSlots] = {}
        self._watch = ToolWatch()

    async def play_group(
        self, task: Task, problem: Problem, conversations: Iterable[Conversation], state: TrainerState
    ) -> list[Rollout]:
        """Plays each conversation in an environment of its own, and then judges them as a group."""

        async def play(conversation: Conversation) -> Rollout:
            return await self.play(task.environment(problem), conversation)

        rollouts = await asyncio.gather(*map(play, conversations))
        await judge_group(task, problem, rollouts, state)
        return rollouts

    async def play(self, environment: Environment, conversation: Conversation) -> Rollout:
        limits = environment.limits
        slot = self._slots.setdefault(limits, EpisodeSlots(limits)).slot() if limits else nullcontext()
        return await _Episode(environment, conversation, self._watch).play(slot)


async def judge_group(task: Task, problem: Problem, rollouts: Sequence[Rollout], state: TrainerState) -> None:
    """Gives a group's rollouts their final verdicts. Those that were not graded keep theirs."""
    graded = [rollout for rollout in rollouts if EpisodeResult in rollout.extras]
    verdicts = await task.judge_group(problem, [rollout.extras.pop(EpisodeResult) for rollout in graded], state)
    for rollout, verdict in zip(graded, verdicts, strict=True):
        rollout.verdict = verdict


Barrier = Callable[[], Awaitable[None]]
"""Awaited before each reply. It returns when every open episode is ready for one."""


class EpisodeSlots:
    """A semaphore for the episodes that have the same limits and, under `lockstep`, a barrier between their turns."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._semaphore = asyncio.Semaphore(limits.at_once)
        self._arrivals = itertools.count()
        self._unfinished = 0
        """The episodes that are open or queued."""
        self._waiting: dict[int, asyncio.Event] = {}
        """Those at the barrier, by order of arrival. They are released in that order, so that batches repeat."""

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[Barrier | None]:
        arrival = next(self._arrivals)
        self._unfinished += 1
        try:
            async with self._semaphore:
                yield functools.partial(self._wait, arrival) if self._limits.lockstep else None
        finally:
            self._unfinished -= 1
            self._waiting.pop(arrival, None)
            self._release_if_all_wait()

    async def _wait(self, arrival: int) -> None:
        released = self._waiting[arrival] = asyncio.Event()
        asyncio.get_running_loop().call_soon(self._release_if_all_wait)  # by then, the others have been counted
        await released.wait()

    def _release_if_all_wait(self) -> None:
        if len(self._waiting) >= min(self._unfinished, self._limits.at_once):
            for arrival in sorted(self._waiting):
                self._waiting.pop(arrival).set()


class _ConversationError(Exception):
    """Wraps an error of the model or its sampler, so that it is not taken for a crash of the environment."""


class _Episode:
    """One conversation in one environment, from its opening to its rollout."""

    def __init__(self, environment: Environment, conversation: Conversation, watch: ToolWatch) -> None:
        self._environment, self._conversation, self._watch = environment, conversation, watch
        self._is_agent = environment.limits is not None
        self._limits = environment.limits or _ONE_TURN
        self._tools = Tools(environment)
        self._suffix = ""
        self._last = Turn("", Reply(""), Finish.STOP)
        self._steps: list[tuple[Call | str, Observation]] = []
        self._messages: list[Message] = []
        self._uses: dict[str, ToolUse] = {}
        self._artefacts: dict[str, str] = {}

    async def play(self, slot: AbstractAsyncContextManager[Barrier | None]) -> Rollout:
        finish, verdict = Finish.CRASHED, Verdict.broken("The episode was abandoned.")
        try:
            async with slot as barrier:
                finish, verdict = await self._run(barrier)
        finally:
            rollout = self._conversation.close(finish, verdict)
        self._annotate(rollout)
        return rollout

    async def _run(self, barrier: Barrier | None) -> tuple[Finish, Verdict]:
        """Opens and closes the environment. An exception in it ends the episode as crashed."""
        try:
            async with self._environment:
                finish, verdict = await self._converse_and_grade(barrier)
            self._artefacts |= self._environment.artefacts()
        except _ConversationError as error:
            raise error.args[0] from None
        except BrokenToolError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, EtudeError) else f"{type(error).__name__}: {error}"
            return Finish.CRASHED, Verdict.broken(cause)
        return finish, verdict

    async def _converse_and_grade(self, barrier: Barrier | None) -> tuple[Finish, Verdict]:
        try:
            async with asyncio.timeout(self._limits.seconds) as deadline:
                finish = await self._converse(barrier)
        except TimeoutError:
            if not deadline.expired():
                raise
            return Finish.TIMEOUT, Verdict.of(False)
        if finish is Finish.PROMPT_TOO_LONG:
            return finish, Verdict.of(False)
        verdict = await self._environment.grade(self._last.text, self._last.tokens)
        if not isinstance(verdict, Verdict) or not math.isfinite(verdict.score):
            raise EtudeError(f"The environment's `grade` must give a Verdict with a finite score, not {verdict!r:.80}.")
        return finish, verdict

    async def _converse(self, barrier: Barrier | None) -> Finish:
        observations: list[Message] = []
        self._suffix = self._environment.prompt_suffix()
        if self._suffix:
            self._conversation.extend_prompt(self._suffix)
        while True:
            if barrier:
                await barrier()
            try:
                turn = await self._conversation.reply_to(observations)
            except Exception as error:
                raise _ConversationError(error) from error
            if turn is None:
                return Finish.CONTEXT_FULL if observations else Finish.PROMPT_TOO_LONG
            self._last, observations = turn, []
            self._messages.append(turn.reply.message())
            actions: Sequence[Call | str] = turn.reply.calls or [turn.text]
            for action in actions:
                observation = await self._act(action)
                self._steps.append((action, observation))
                if observation.ends:
                    return turn.finish
                role = {"role": "tool", "name": action.name} if isinstance(action, Call) else {"role": "user"}
                observations.append({**role, "content": observation.text})
                self._messages.append(observations[-1])
                if len(self._steps) >= self._limits.turns:
                    return turn.finish if turn.finish is Finish.CONTEXT_FULL else Finish.MAX_TURNS
                if self._limits.stop_loops and is_stuck(self._steps):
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
        use = self._uses.setdefault(tool.name, ToolUse())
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

    def _annotate(self, rollout: Rollout) -> None:
        """Adds the environment's side: rewards for turns, an agent's transcript, and what `judge_group` reads."""
        if reward := sum(observation.reward for _, observation in self._steps):
            rollout.shaping["turns"] = reward
        if self._is_agent:
            verdict = rollout.verdict
            if verdict.error is not None and self._limits.crash_is_failure:
                self._artefacts["crash"] = verdict.error
                rollout.finish, verdict = Finish.CRASHED, Verdict.of(False)
            rollout.verdict = replace(verdict, metrics=with_metrics({"turns": len(self._steps)}, verdict.metrics))
            rollout.extras[Transcript] = Transcript(self._messages, self._artefacts, self._uses, self._suffix)
        if rollout.judged and rollout.finish not in (Finish.TIMEOUT, Finish.CRASHED):
            tokens, messages = (rollout.tokens, self._messages) if self._is_agent else (self._last.tokens, ())
            rollout.extras[EpisodeResult] = EpisodeResult(
                self._last.text,
                tokens,
                rollout.verdict,
                messages,
                self._environment.has_answer,
                self._environment.for_rewards(),
                self._suffix,
            )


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
