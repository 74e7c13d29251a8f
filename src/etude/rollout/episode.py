"""The episode loop: the model replies, the environment answers its tool calls, and at the end grades it.

A single turn is an episode whose environment has no tools and ends at the first reply. With a harness, the agent's own
loop asks for the replies, over HTTP, and the rest is the same.
"""

import asyncio
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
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
from etude.core.harness import MODEL, AgentExitError, Harness
from etude.core.records import Finish, Problem, Rollout, Tokens, Verdict, with_metrics
from etude.envs.tools import Tools
from etude.rollout.chat_api import ApiError, ChatRequest, Json, completion, context_exceeded
from etude.rollout.chat_server import ChatServer
from etude.rollout.slots import Barrier, EpisodeSlots
from etude.rollout.tool_formats import UNREADABLE, reply_of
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
    usage: tuple[int, int] = (0, 0)
    """How many tokens its context held, and how many were sampled."""


@dataclass(frozen=True, slots=True)
class Continuation:
    """Says that a request is an earlier one of its episode, with the reply to that and then some observations."""

    number: int
    observations: Sequence[Message]


class Conversation(Protocol):
    """The model's side of one episode, which keeps its history: as token ids, or as messages for an endpoint."""

    def extend_prompt(self, suffix: str) -> None:
        """Adds to the prompt's last message, before the first reply."""

    async def reply_to(self, observations: Sequence[Message]) -> Turn | None:
        """The reply to these, or None if they leave no room for one."""

    async def complete(self, request: ChatRequest, number: int, after: Continuation | None) -> Turn | None:
        """The reply to a harness's request, or None if there is no room. A faulty request is an `ApiError`."""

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
        kind = _HarnessEpisode if isinstance(environment, Harness) else _Episode
        return await kind(environment, conversation, self._watch).play(slot)


async def judge_group(task: Task, problem: Problem, rollouts: Sequence[Rollout], state: TrainerState) -> None:
    """Gives a group's rollouts their final verdicts. Those that were not graded keep theirs."""
    graded = [rollout for rollout in rollouts if EpisodeResult in rollout.extras]
    verdicts = await task.judge_group(problem, [rollout.extras.pop(EpisodeResult) for rollout in graded], state)
    for rollout, verdict in zip(graded, verdicts, strict=True):
        rollout.verdict = verdict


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
        self._prompt: Sequence[Message] | None = None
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
            rollout.verdict = replace(verdict, metrics=with_metrics(self._figures(rollout), verdict.metrics))
            rollout.extras[Transcript] = Transcript(
                self._messages, self._artefacts, self._uses, self._suffix, self._prompt
            )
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

    def _figures(self, rollout: Rollout) -> dict[str, float]:
        return {"turns": len(self._steps)}


class _HarnessEpisode(_Episode):
    """An episode whose replies an outside agent asks for: in any order, several at once, and after any history."""

    _environment: Harness

    def __init__(self, environment: Environment, conversation: Conversation, watch: ToolWatch) -> None:
        super().__init__(environment, conversation, watch)
        self._requests = self._turns = 0
        self._replies: dict[bytes, tuple[int, Sequence[Call | str]]] = {}
        """Each reply's number and actions, by the digest of the history that ends with it."""
        self._histories: set[bytes] = set()
        """The digests of all that the transcript shows."""
        self._tip = self._observed = b""
        self._one_at_a_time = asyncio.Lock()
        self._limit: Finish | None = None
        self._refusal: ApiError | None = None
        """What the last request got, if not a reply."""
        self._cut_off = asyncio.get_running_loop().create_future()
        self._has_failed = False

    async def _converse(self, barrier: Barrier | None) -> Finish:
        async def serve(request: ChatRequest) -> Json:
            async with self._one_at_a_time if barrier else nullcontext():  # An episode has one place at the barrier.
                try:
                    answer, self._refusal = await self._serve(request, barrier), None
                except ApiError as error:
                    self._refusal = error
                    raise
                return answer

        async with ChatServer(await self._environment.listen(), serve) as server:
            running = asyncio.create_task(self._environment.run(server.endpoint))
            try:
                await asyncio.wait([running, self._cut_off], return_when=asyncio.FIRST_COMPLETED)
            finally:
                running.cancel()
                [outcome] = await asyncio.gather(running, return_exceptions=True)
        if self._cut_off.done():
            self._cut_off.result()  # Raises the sampler's error, if that was the cause.
        return self._ending(outcome)

    def _ending(self, outcome: BaseException | None) -> Finish:
        """An agent that gives up at a limit has not crashed."""
        if self._limit:
            return self._limit
        if self._refusal and self._refusal.code == context_exceeded().code:
            return Finish.CONTEXT_FULL if self._messages else Finish.PROMPT_TOO_LONG
        if isinstance(outcome, AgentExitError) and self._messages:
            self._has_failed, self._artefacts["agent_error"] = True, str(outcome)
        elif isinstance(outcome, Exception):
            raise outcome
        elif outcome or not self._messages:
            cause = self._refusal or "Give its client the endpoint's base_url and api_key."
            raise EtudeError("The harness was cancelled." if outcome else f"The harness got no reply. {cause}")
        return self._last.finish

    async def _serve(self, request: ChatRequest, barrier: Barrier | None) -> Json:
        after = self._continuation(request)
        if self._turns >= self._limits.turns:
            self._limit = self._limit or Finish.MAX_TURNS
        if self._limit:
            if self._environment.is_cut_off and not self._cut_off.done():
                self._cut_off.set_result(None)
            raise ApiError(f"The episode has ended by {self._limit}. No more replies are given.", self._limit.value)
        number, turn = self._requests, None
        self._requests += 1
        self._turns += 1  # Taken now, so that requests made together cannot pass the limit.
        try:
            if barrier:
                await barrier()
            turn = await self._conversation.complete(request, number, after)
        except ApiError:
            raise
        except Exception as error:
            if not self._cut_off.done():
                self._cut_off.set_exception(_ConversationError(error))
            raise ApiError("The model has failed.", "server_error", 500) from None
        finally:
            self._turns -= turn is None
        if turn is None:
            raise context_exceeded()
        message = request.shown(turn.text, turn.reply)
        self._record(request, number, turn, message)
        return completion(message, number, MODEL, turn.finish.truncated, turn.usage)

    def _continuation(self, request: ChatRequest) -> Continuation | None:
        """Finds the reply that the request goes on from, and looks for a loop in what that reply led to."""
        roles = [message["role"] for message in request.messages]
        known = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        if known == len(roles) or request.digests[known] not in self._replies:
            return None
        (number, actions), observations = self._replies[request.digests[known]], request.messages[known:]
        if request.digests[known] == self._tip and request.digests[-1] != self._observed:
            self._observed = request.digests[-1]  # A request that is sent again is no new step.
            self._steps += zip(actions, (Observation(own["content"]) for own in observations), strict=False)
            if self._limits.stop_loops and is_stuck(self._steps):
                self._limit = self._limit or Finish.LOOP
        return Continuation(number, observations)

    def _record(self, request: ChatRequest, number: int, turn: Turn, message: Message) -> None:
        kept = sum(digest in self._histories for digest in request.digests[1:])
        if self._prompt is None:
            self._prompt = request.messages
        else:
            if request.digests[kept] != self._tip:
                self._steps.clear()
                note = f"The next request keeps the first {kept} messages of an earlier one, and goes on:"
                self._messages.append({"role": "history", "content": note if kept else "A new conversation begins:"})
            self._messages += request.messages[kept:]
        self._messages.append(message)
        self._last, self._tip = turn, request.digest_with(message)
        self._histories.update(request.digests, [self._tip])
        calls = reply_of(message).calls
        if not request.is_stopped(turn.text):  # or the sampled ids would hold text that the agent never saw
            self._replies[self._tip] = number, calls or [turn.text]
        self._turns += max(0, len(calls) - 1)
        self._environment.has_answer = not calls
        for name in (call.name for call in calls if any(call.name == tool.name for tool in request.tools)):
            self._uses.setdefault(name, ToolUse()).calls += 1

    def _figures(self, rollout: Rollout) -> dict[str, float]:
        return {"turns": self._turns, "segments": len(rollout.segments), "agent_errors": float(self._has_failed)}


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
