"""A task's reward as a weighted sum of its own terms and the user's functions, and what counts as success."""

import asyncio
import functools
import inspect
import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, Self

from pydantic import BeforeValidator, PlainValidator, PositiveFloat, PositiveInt, model_validator

from etude.config.components import domain_of
from etude.core.environment import EpisodeResult
from etude.core.records import UNTRAINED, Problem, Prompt, Row, Success, Tokens, TrainerState, Verdict
from etude.core.threads import run_blocking
from etude.data.paths import anchor_reference
from etude.tasks.task import Task, guarded
from etude.verifiers.calls import Reward, Score
from etude.verifiers.functions import RewardFunction
from etude.verifiers.rubric import Rubric, RubricReward
from etude.verifiers.shaping import ShapedTerm, Shaping

RUBRIC, SHAPED = "rubric", "shaped"


def listed(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def _as_verifiers(given: Any) -> Any:
    if given is None:
        return None
    if not (entries := listed(given)) or not all(callable(entry) or isinstance(entry, str) for entry in entries):
        raise ValueError(f"must be a name, file.py:function or a list of those, not {given!r:.80}.")
    return tuple(map(anchor_reference, entries)) if len(entries) > 1 else anchor_reference(entries[0])


Verifiers = Annotated[str | Reward | tuple[str | Reward, ...] | None, PlainValidator(_as_verifiers)]


class RewardTerm(Protocol):
    """One of a task's rewards."""

    @property
    def takes_groups(self) -> bool: ...

    async def __call__(
        self, prompt: Prompt, row: Row, results: Sequence[EpisodeResult], state: TrainerState
    ) -> list[Score]: ...


@dataclass(frozen=True, slots=True)
class _ShapedReward:
    term: ShapedTerm
    takes_groups: bool = False

    async def __call__(
        self, prompt: Prompt, row: Row, results: Sequence[EpisodeResult], state: TrainerState
    ) -> list[Score]:
        return [Score(None if own.verdict.error else self.term.measure(own.reply, own.verdict)) for own in results]


class RewardedTask(Task):
    """A task whose reward the user can replace or add to.

    An episode ends with the task's own verdict. The user's functions follow once its whole group has been played.
    """

    shaped_terms: ClassVar[Shaping] = {}
    """The terms of its published training reward. `verifier` may name each, or all as `shaped`."""

    verifier: Verifiers = None
    """The reward, if not the task's own: `shaped`, `file.py:function`, `rubric`, or a list, which may name the task."""
    rubric: Rubric | None = None
    """A judge and its criteria, for the entry `rubric` of `verifier`."""
    reward_weights: Annotated[tuple[float, ...], BeforeValidator(listed)] | None = None
    """A weight for each entry of `verifier`. By default all are 1."""
    correct_at: float | None = None
    """The least reward that counts as correct, where only your own functions give it."""
    timeout: PositiveFloat = 60.0
    """The seconds that your function may take for each completion, or the rubric's judge for each call."""
    concurrency: PositiveInt | None = None
    """The most calls of each of your functions at once. By default 256 if async, 64 for `rubric`, or else up to 8."""

    # What a subclass defines.

    @abstractmethod
    def verify_own(self, problem: Problem, completion: str) -> Verdict:
        """The verdict of the task's own verifier."""

    @property
    def own_verifier(self) -> str | None:
        """The name of the task's own verifier, if it has one. It decides what is correct, listed or not."""
        return domain_of(self.name)

    def prompt_for_rewards(self, problem: Problem) -> Prompt:
        return problem.prompt

    def added_rewards(self) -> Mapping[str, RewardTerm]:
        """Rewards of weight 1 that count beside those of `verifier`, by name."""
        return {}

    # What the base provides.

    @property
    def verifiers(self) -> tuple[str | Reward, ...]:
        return () if self.verifier is None or self._is_redefined("verifier") else listed(self.verifier)

    @property
    def has_functions(self) -> bool:
        return any(map(is_function, self.verifiers))

    @property
    def takes_groups(self) -> bool:
        return any(function and function.takes_groups for function in self._terms.values())

    def best_score(self, own: float) -> float:
        """The most that it pays, where its own verifier pays `own`. What the user's functions may add is not known."""
        terms = zip(self._terms.values(), self._weights, strict=True)
        shaped = math.fsum(weight for term, weight in terms if isinstance(term, _ShapedReward) and weight > 0)
        return shaped + own * (not shaped or self.own_verifier in self.verifiers)

    def with_shaped_rewards(self) -> Self:
        is_chosen = any(getattr(self, key, None) for key in ("verifier", "partial_credit", "format_reward"))
        return self.model_copy(update={"verifier": SHAPED}) if self.shaped_terms and not is_chosen else self

    def check(self) -> None:
        _ = self._terms  # Imports the functions, and checks how they are called.
        if self._rubric:
            self._rubric.check()

    def check_judged(self, problem: Problem) -> None:
        if self._rubric:
            self._rubric.criteria_of(problem.row)
            self._rubric.reference_of(problem.row)

    @property
    def _rubric(self) -> Rubric | None:
        return None if self._is_redefined("rubric") else self.rubric

    def verify(self, problem: Problem, completion: str, tokens: Tokens = ()) -> Verdict:
        if not self._replaces_score:
            return self.verify_own(problem, completion)
        result = EpisodeResult(completion, tokens, self._own_verdict(problem, completion))
        return run_blocking(self._apply(problem, [result], UNTRAINED))[0]

    def judge_reply(self, problem: Problem, completion: str, tokens: Tokens = ()) -> Verdict:
        return self._own_verdict(problem, completion) if self._awaits_group else self.judge(problem, completion, tokens)

    async def judge_group(
        self, problem: Problem, results: Sequence[EpisodeResult], state: TrainerState = UNTRAINED
    ) -> list[Verdict]:
        judge = self._apply if self._awaits_group and results else super().judge_group
        return await judge(problem, results, state)

    @property
    def _awaits_group(self) -> bool:
        """Whether the user's functions run once the group is complete. A subclass's own `verify` calls them itself."""
        return any(self._terms.values()) and type(self).verify is RewardedTask.verify

    @property
    def _replaces_score(self) -> bool:
        return self.has_functions or any(map(self._terms_of, self.verifiers))

    def _terms_of(self, entry: str | Reward) -> Shaping:
        """The terms that an entry of `verifier` stands for."""
        return {name: term for name, term in self.shaped_terms.items() if entry in (name, SHAPED)}

    def _own_verdict(self, problem: Problem, completion: str) -> Verdict:
        return guarded(self.verify_own, problem, completion) if self.own_verifier else Verdict.of(False)

    async def _apply(self, problem: Problem, results: Sequence[EpisodeResult], state: TrainerState) -> list[Verdict]:
        async def scores(function: RewardTerm | None) -> list[Score]:
            if function is None:
                return [Score(result.verdict) for result in results]
            return await function(self.prompt_for_rewards(problem), problem.row, results, state)

        by_function = await asyncio.gather(*map(scores, self._terms.values()))
        return [self._combine(result.verdict, own) for result, *own in zip(results, *by_function, strict=True)]

    def _combine(self, own: Verdict, scores: Sequence[Score]) -> Verdict:
        """As in TRL, a function that gives None adds nothing, and a completion that all give None is left out."""
        weighted = zip(scores, self._weights, strict=True)
        terms = [(score.value, weight) for score, weight in weighted if score.value is not None]
        verdicts = [value for value, _ in terms if isinstance(value, Verdict)]
        if broken := next((verdict for verdict in (own, *verdicts) if verdict.error is not None), None):
            return broken
        if not terms:
            return Verdict.broken("The verifier returned None or NaN. It must return a bool, a number or a Verdict.")
        total = math.fsum(weight * _number(value) for value, weight in terms)
        correct, success = (own.correct, Success.STATED) if self.own_verifier else self._success(terms, total)
        sources: list[Score | Verdict] = [*scores, *verdicts, own]
        named = zip(self._terms, scores, strict=True)
        return Verdict(
            correct,
            total,
            {name: value for each in sources for name, value in each.metrics.items()},
            rewards={name: _number(score.value) for name, score in named if score.value is not None},
            success=success,
        )

    def _success(self, terms: Sequence[tuple[bool | float | Verdict, float]], total: float) -> tuple[bool, Success]:
        """Whether a completion that only the user's functions judge is correct, and on what grounds."""
        values = [value for value, _ in terms]
        verdicts = [value for value in values if isinstance(value, Verdict)]
        if self.correct_at is not None and (len(self._terms) > 1 or isinstance(values[0], float)):
            return total >= self.correct_at or math.isclose(total, self.correct_at), Success.STATED
        if verdicts:
            return all(verdict.correct for verdict in verdicts), Success.STATED
        if all(isinstance(value, bool) for value in values):  # A negative weight marks a check that should fail.
            return all(value == (weight > 0) for value, weight in terms if weight), Success.STATED
        # With a format reward beside correctness, a total of 1 is not full marks, even if none has been higher yet.
        full_marks = math.fsum(weight for _, weight in terms if weight > 0)
        if math.isclose(full_marks, 1) and all(0 <= each <= 1 + 1e-9 for each in (total, *map(_number, values))):
            return math.isclose(total, 1), Success.INFERRED
        return False, Success.UNKNOWN

    @functools.cached_property
    def _terms(self) -> dict[str, RewardTerm | None]:
        """The rewards, by the name under which each is logged. None stands for the task's own verifier."""
        named: list[tuple[str, RewardTerm | None]] = []
        for entry in self.verifiers:
            if self._rubric and entry == RUBRIC:
                named.append((RUBRIC, RubricReward(self._rubric, self.timeout, self.concurrency)))
                continue
            if shaped := self._terms_of(entry):
                named += [(name, _ShapedReward(term)) for name, term in shaped.items()]
                continue
            own = RewardFunction(entry, self.timeout, self.concurrency) if is_function(entry) else None
            named.append((own.name if own else str(entry), own))
        terms: dict[str, RewardTerm | None] = {}
        for base, function in (*named, *self.added_rewards().items()):
            names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
            terms[next(name for name in names if name not in terms)] = function
        return terms

    @functools.cached_property
    def _weights(self) -> list[float]:
        """One for each of `_terms`. An entry's weight multiplies those that its shaped terms have."""
        weights: list[float] = []
        for entry, weight in zip(self.verifiers, self.reward_weights or itertools.repeat(1.0), strict=False):
            weights += [weight * term.weight for term in self._terms_of(entry).values()] or [weight]
        return weights + [1.0] * (len(self._terms) - len(weights))

    @model_validator(mode="after")
    def _validate_rewards(self) -> Self:
        if not self._needs_code_for_rewards:
            self._check_rewards()
        return self

    @property
    def _needs_code_for_rewards(self) -> bool:
        """Whether only the user's code can tell `own_verifier`. Reading a recipe runs none, so `check` must ask."""
        return False

    def _check_rewards(self) -> None:
        if RUBRIC in self.verifiers and not self._rubric:
            raise ValueError("verifier lists rubric, which needs the table task.rubric: a url, a model and criteria.")
        if RUBRIC not in self.verifiers:
            self._refuse_changed('unless verifier is or lists "rubric"', "rubric")
        names = [entry for entry in self.verifiers if not is_function(entry) and not self._terms_of(entry)]
        if SHAPED in names:
            raise ValueError(f"{self.name} has no published shaped reward. Remove {SHAPED!r} from verifier.")
        if unknown_name := next((name for name in names if name != self.own_verifier), None):
            raise ValueError(
                f"verifier {unknown_name!r} is neither file.py:function nor {self._describe_own(str(unknown_name))}"
            )
        if len(names) > 1:
            raise ValueError(f"verifier lists {self.own_verifier} twice. Give it a weight in reward_weights instead.")
        if not self.has_functions:
            self._refuse_changed("without a function of yours in verifier", "timeout", "concurrency")
        if not self._replaces_score:
            self._refuse_changed("without a function of yours in verifier", "reward_weights")
        elif self.reward_weights is not None and len(self.reward_weights) != len(self.verifiers):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} weights, and verifier {len(self.verifiers)} entries. "
                "Give one weight for each."
            )
        if self.own_verifier and (self.has_functions or self.correct_at != 1):  # It pays 1 for a correct answer.
            self._refuse_changed(f"when {self.own_verifier} decides what is correct", "correct_at")
        if self.verifiers and not names:
            when = "when only your own functions give the reward"
            if any(map(self._terms_of, self.verifiers)):
                when = f"under the shaped reward, unless verifier is or lists {self.own_verifier!r}"
            self._refuse_changed(when, "partial_credit", "format_reward")

    def _describe_own(self, unknown_name: str) -> str:
        terms = ", ".join(self.shaped_terms)
        shaped = f" Its shaped reward is {SHAPED!r}, with the terms {terms}." if terms else ""
        return f"'{self.own_verifier}', which stands for the task's own.{shaped}"

    def _refuse_changed(self, when: str, *keys: str) -> None:
        for key in keys:
            if key in type(self).model_fields and self.is_changed(key) and not self._is_redefined(key):
                raise ValueError(f"{key} would do nothing {when}. Remove it.")

    def _is_redefined(self, key: str) -> bool:
        """Whether a user's subclass has a setting of this name, with a meaning of its own."""
        owner = next(kind for kind in type(self).__mro__ if key in inspect.get_annotations(kind))
        return not owner.__module__.startswith("etude.")


def is_function(entry: str | Reward) -> bool:
    """Whether an entry of `verifier` is the user's or the rubric, and not the name of a task's own verifier."""
    return not isinstance(entry, str) or ":" in entry or entry == RUBRIC


def _number(value: bool | float | Verdict) -> float:
    return value.score if isinstance(value, Verdict) else float(value)
