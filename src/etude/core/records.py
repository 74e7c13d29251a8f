"""The records that pass from curriculum to learner, and on to the run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Generic, Literal, Self, TypeVar

from etude.core.errors import without_secrets

Row = Mapping[str, Any]
"""One row of a data set, under the data set's own column names."""

Prompt = str | Sequence[Mapping[str, Any]]
"""Chat messages (`role`, `content`), or text that becomes one user message."""

Tokens = tuple[int, ...]
Split = Literal["train", "test"]
Extra = TypeVar("Extra")
Value = TypeVar("Value")


def with_metrics(figures: Mapping[str, Any], metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `metrics`, which may be a user's, into etude's `figures`. A name that is taken gains a suffix."""
    merged = dict(figures)
    for name, value in metrics.items():
        while name in merged:
            name += "_metric"
        merged[name] = value
    return merged


class Completion(str):
    """A reply's text, with the two facts that a verifier needs and cannot read from it.

    It is a `str`, so a user's verifier need not know of it. Plain text stands for a whole reply.
    """

    ended: bool
    """Whether the model stopped by itself, and was not cut off at a limit."""
    starts_in_reasoning: bool
    """Whether the prompt left a `<think>` open, as the chat templates of many reasoning models do."""

    def __new__(cls, text: str, *, ended: bool = True, starts_in_reasoning: bool = False) -> Self:
        completion = super().__new__(cls, text)
        completion.ended, completion.starts_in_reasoning = ended, starts_in_reasoning
        return completion

    @classmethod
    def of(cls, text: str) -> Self:
        return text if isinstance(text, cls) else cls(text)


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    """Unique in its split, and unchanged when the rows are reordered."""
    domain: str
    """The name under which its metrics are reported: its task's, or a part of a mix."""
    prompt: Prompt
    row: Row
    solution: str | None = None
    """A worked answer for supervised training, where the data has one."""
    confidential: bool = False
    """Its authors ask that it stay unpublished, so neither it nor answers to it are logged or shown."""


class Success(StrEnum):
    """Where a verdict's `correct` comes from."""

    STATED = "stated"
    """A verifier, a bool, or a threshold that the user set."""
    INFERRED = "inferred"
    """A bare reward from 0 to 1, with 1 taken as correct. It may yet turn out to leave that range, or never reach 1."""
    UNKNOWN = "unknown"
    """Nowhere: the reward is on some other scale. `correct` is False and must not be counted."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """A verifier's judgement of one completion."""

    correct: bool
    score: float
    """The task's reward: success, plus whatever partial credit and format rewards are turned on."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Further figures to report, such as the share of right cells. They are not rewarded."""
    error: str | None = None
    """Why the verifier itself broke. Such a verdict is counted, and left out of baselines and pass rates."""
    rewards: Mapping[str, float] = field(default_factory=dict, compare=False)
    """What each entry of `task.verifier` gave before weighting, if the user's functions are among them."""
    success: Success = field(default=Success.STATED, compare=False)

    def __post_init__(self) -> None:
        if self.error is not None:  # It is stored with the run, and shown in reports that are passed around.
            object.__setattr__(self, "error", without_secrets(str(self.error)))

    @classmethod
    def of(cls, correct: bool) -> "Verdict":
        return cls(correct, float(correct))

    @classmethod
    def broken(cls, error: str) -> "Verdict":
        return cls(False, 0.0, error=error)


class Finish(StrEnum):
    """Why a rollout ended."""

    STOP = "stop"
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"
    PROMPT_TOO_LONG = "prompt_too_long"
    MAX_TURNS = "max_turns"
    LOOP = "loop"
    TIMEOUT = "timeout"
    CRASHED = "crashed"

    @property
    def truncated(self) -> bool:
        return self in (Finish.MAX_TOKENS, Finish.CONTEXT_FULL)


@dataclass(slots=True)
class Segment:
    """One sequence of token ids as the model saw it. The per-token fields all run along `tokens`."""

    prompt: Tokens
    """The context of its first turn."""
    tokens: Tokens = ()
    """Everything after the prompt, exactly as sampled or given; never decoded and encoded again."""
    sampled: Sequence[bool] = ()
    """Whether the policy chose the token."""
    trained: Sequence[bool] = ()
    """Whether the loss covers the token. A given token can be trained and not sampled."""
    logprobs: Sequence[float] = ()
    """The sampler's log-probability at its temperature; 0 where not sampled."""
    versions: Sequence[int] = ()
    """How many steps of training the weights that sampled the token had seen."""
    finish: Finish = Finish.STOP
    """Why its last turn ended."""
    extras: dict[type, Any] = field(default_factory=dict)
    """Records about these tokens, keyed by type: expert routes, truncation supports, a denoising trace."""


class _PerToken(Generic[Value]):
    """A per-token field of `Segment`, read and assigned on a rollout as one sequence over all its segments."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, rollout: "Rollout | None", owner: type) -> Sequence[Value]:
        parts = [getattr(segment, self._name) for segment in rollout.segments] if rollout else []
        return parts[0] if len(parts) == 1 else [value for part in parts for value in part]

    def __set__(self, rollout: "Rollout", values: Sequence[Value]) -> None:
        start = 0
        for segment in rollout.segments:
            setattr(segment, self._name, values[start : start + len(segment.tokens)])
            start += len(segment.tokens)


@dataclass(slots=True)
class Rollout:
    """One attempt at a problem. `tokens` and the other per-token members run through all its segments in order."""

    segments: list[Segment]
    """One, unless some turn's context did not extend the turn before. Empty if there are no token ids."""
    finish: Finish
    text: str
    verdict: Verdict
    passes: int = 0
    """Forward passes that sampling it took."""
    budget: int | None = None
    """The most tokens that the policy could have sampled over an episode's turns. None for a single reply."""
    shaping: dict[str, float] = field(default_factory=dict)
    """Rewards from outside the task, by source. They move advantages, never pass rates."""
    extras: dict[type, Any] = field(default_factory=dict)
    """Records about the whole attempt, such as its transcript, keyed by type."""

    sampled = _PerToken[bool]()
    trained = _PerToken[bool]()
    logprobs = _PerToken[float]()
    versions = _PerToken[int]()

    @property
    def prompt(self) -> Tokens:
        return self.segments[0].prompt if self.segments else ()

    @property
    def tokens(self) -> Tokens:
        return sum((segment.tokens for segment in self.segments), ())

    @property
    def reward(self) -> float:
        return self.verdict.score + sum(self.shaping.values())

    @property
    def judged(self) -> bool:
        """Whether it has a usable reward: the verifier worked, and the prompt fitted."""
        return self.verdict.error is None and self.finish is not Finish.PROMPT_TOO_LONG

    def extra(self, kind: type[Extra]) -> Extra:
        """A record from its only segment's extras, or else from its own."""
        found = self.segment_extras(kind) if len(self.segments) == 1 else []
        return found[0] if found else self.extras[kind]

    def segment_extras(self, kind: type[Extra]) -> list[Extra]:
        """The record of this type from each segment that has one."""
        return [segment.extras[kind] for segment in self.segments if kind in segment.extras]

    def split(self) -> list["Rollout"]:
        """Each segment as a rollout of its own, with its own ending and this one's verdict and rewards."""
        if [segment.finish for segment in self.segments] == [self.finish]:
            return [self]
        return [replace(self, segments=[segment], finish=segment.finish) for segment in self.segments]


@dataclass(frozen=True, slots=True)
class StepAdvantages:
    """An advantage for each denoising pass: an extra of a segment that has `StepRewards`."""

    values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Draw:
    """One choice of a problem. A problem drawn twice makes two draws, and two groups."""

    id: int
    """Its number among the run's draws."""
    index: int
    """The problem's index in its split."""


@dataclass(frozen=True, slots=True)
class Group:
    """The rollouts of one draw. Groups may differ in size."""

    draw: Draw
    problem: Problem
    rollouts: Sequence[Rollout]
    advantages: Sequence[float] = ()
    """One per rollout, 0 for those not judged. Filled in before a curriculum or an objective sees the group."""

    @property
    def judged(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.judged]

    @property
    def has_signal(self) -> bool:
        passes = (each for rollout in self.rollouts for each in rollout.segment_extras(StepAdvantages))
        return any(self.advantages) or any(any(each.values) for each in passes)

    @property
    def has_mixed_outcomes(self) -> bool:
        """Whether some rollouts succeeded and some failed, whatever partial credit and shaping say."""
        return len({rollout.verdict.correct for rollout in self.judged}) == 2


@dataclass(frozen=True, slots=True)
class TrainerState:
    """How far training has come, under the names that TRL's reward functions read."""

    global_step: int
    """The steps that were trained before the one that the completions are for."""
    max_steps: int
    epoch: float = 0.0
    """The problems drawn before these completions' batch, as a multiple of the training split."""


UNTRAINED = TrainerState(0, 1)
