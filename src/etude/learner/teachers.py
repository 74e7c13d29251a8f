"""The model that scores an objective's teacher views: loaded beside the student, or on a server."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import httpx2
import torch

from etude.core.errors import EtudeError
from etude.core.sequences import batched
from etude.core.threads import run_blocking
from etude.core.views import View
from etude.data import http
from etude.inference.remote import scoring
from etude.inference.remote.wire import Json
from etude.learner.micro_batches import MicroBatcher, pack
from etude.models.loading import load_policy
from etude.models.outline import weightless_policy
from etude.models.policy import Policy
from etude.models.readout import Scores
from etude.models.settings import InferenceSettings
from etude.models.source import model_fingerprint
from etude.objectives.teacher import Teacher

Result = TypeVar("Result")
Scorer = Callable[[Sequence[View]], list[Scores]]

RETRIES = 8
"""Their pauses add up to two minutes, in which a server can restart."""
REQUESTS_AT_ONCE = 32
SECONDS = 600.0
_IDS_AT_ONCE = 4096


def find_teacher(
    settings: Teacher, location: str, student: InferenceSettings, temperature: float
) -> "LocalTeacher | ServedTeacher":
    """Refuses a teacher that cannot score this student's views. It reads no weights."""
    outline = weightless_policy(student)
    if settings.url:
        return ServedTeacher(settings, outline, temperature)
    own = {"name": location, "quantise": settings.quantise, "chat": False}
    return LocalTeacher(InferenceSettings.parse(own | student.model_dump(include={"device", "dtype"})), outline)


class LocalTeacher:
    def __init__(self, settings: InferenceSettings, student: Policy) -> None:
        self._settings = settings
        name, teacher = settings.name, weightless_policy(settings)
        _check_reads(name, scoring.kind_of(teacher.network), teacher.renderer.context, student)
        theirs = teacher.renderer.token_ids
        if differing := [(own, token) for token, own in student.renderer.token_ids.items() if theirs.get(token) != own]:
            own, token = min(differing)
            raise _other_tokenizer(name, f"The student's id {own} is {token!r}, and the teacher's is not")
        if teacher.network.vocabulary < student.network.vocabulary:
            raise _other_tokenizer(name, f"It has {teacher.network.vocabulary} ids, and the student can draw more")

    def fingerprint(self) -> str:
        return model_fingerprint(self._settings.name)

    def load(self, micro_batch_tokens: int | None, warn: Callable[[str], None]) -> Scorer:
        policy = load_policy(self._settings)
        batcher = MicroBatcher(policy, micro_batch_tokens, warn)
        return lambda views: batcher.run(policy.score, views, lambda view: [view], idle=views[0])


class ServedTeacher:
    def __init__(self, settings: Teacher, student: Policy, temperature: float) -> None:
        assert settings.url
        self._url, self._key_variable = settings.url.rstrip("/").removesuffix("/v1"), settings.key_variable
        [cards] = self._ask("/v1/models", [(None, lambda answer: {own["id"]: own for own in answer["data"]})], 2)
        self._model: str = settings.model or next(iter(cards), "")
        if self._model not in cards or (len(cards) > 1 and not settings.model):
            held = ", ".join(cards) or "no model"
            raise EtudeError(f"The server {self._url} holds {held}. Set objective.teacher.model to the teacher's name.")
        card = cards[self._model]
        self._is_etude = "kind" in card
        if not self._is_etude and temperature != 1:
            raise EtudeError("vLLM scores only at temperature 1. Set sampling.temperature=1, or use etude serve.")
        # An adapter's card leaves the length to its base's.
        if not (context := cards.get(card.get("parent"), card).get("max_model_len")):
            raise EtudeError(f"The teacher at {self._url} is neither etude serve nor vLLM.")
        room = context if self._is_etude else context - 1  # vLLM must have room to write a token
        _check_reads(f"{self._model} at {self._url}", card.get("kind", scoring.AUTOREGRESSIVE), room, student)
        self._check_tokenizer(student, min(context, _IDS_AT_ONCE))

    def fingerprint(self) -> str:
        """A server tells only the name of its weights."""
        return self._model

    def load(self, micro_batch_tokens: int | None, warn: Callable[[str], None]) -> Scorer:
        return self._score

    def _score(self, views: Sequence[View]) -> list[Scores]:
        if self._is_etude:
            batches = list(pack([[view] for view in views], scoring.LARGEST_PASS, shares_prompts=False))
            bodies = [scoring.score_body([views[place] for place in batch]) for batch in batches]
            answers = self._ask("/score_views", [(body, lambda answer: answer["logprobs"]) for body in bodies])
            by_place = {
                place: own for pair in zip(batches, answers, strict=True) for place, own in zip(*pair, strict=True)
            }
            logprobs = [by_place[place] for place in range(len(views))]
        else:
            bodies = [scoring.vllm_body(view, self._model) for view in views]
            readers = [functools.partial(scoring.vllm_logprobs, view=view) for view in views]
            logprobs = self._ask("/v1/completions", list(zip(bodies, readers, strict=True)))
        return [Scores(torch.tensor(own, dtype=torch.float32)) for own in logprobs]

    def _check_tokenizer(self, student: Policy, at_once: int) -> None:
        """Has the server spell every id. Spaces are ignored, since tokenizers have settings that tidy them."""
        runs = list(batched(sorted(student.renderer.token_ids.values()), at_once))
        requests = [({"model": self._model, "tokens": run}, lambda answer: str(answer["prompt"])) for run in runs]
        for run, text in zip(runs, self._ask("/detokenize", requests), strict=True):
            if "".join(text.split()) != "".join(student.renderer.spell(run).split()):
                raise _other_tokenizer(f"{self._model} at {self._url}", f"Ids {run[0]} to {run[-1]} spell other text")

    def _ask(
        self, path: str, requests: Sequence[tuple[Json | None, Callable[[Any], Result]]], retries: int = RETRIES
    ) -> list[Result]:
        """Each request is a body, or None for a GET, and a function that reads the answer's JSON."""

        async def ask_all() -> list[Result]:
            slots = asyncio.Semaphore(REQUESTS_AT_ONCE)

            async def ask(body: Json | None, read: Callable[[Any], Result]) -> Result:
                send = functools.partial(client.request, "POST" if body else "GET", path, json=body)
                async with slots:
                    return await http.with_retries(path, send, lambda response: read(response.json()), retries)

            key = http.key_in(self._key_variable)
            async with http.new_client(self._url, key, httpx2.Timeout(SECONDS, connect=10)) as client:
                return await asyncio.gather(*(ask(*request) for request in requests))

        try:
            return run_blocking(ask_all())
        except (http.HttpError, httpx2.InvalidURL) as error:
            raise EtudeError(
                f"The teacher at {self._url} failed: {error}. Check the server, and objective.teacher's url and "
                "key_variable. The same command then resumes from the last checkpoint."
            ) from None


def _other_tokenizer(teacher: str, evidence: str) -> EtudeError:
    return EtudeError(
        f"The teacher {teacher} has another tokenizer than the student, so it cannot score the student's tokens. "
        f"{evidence}. Choose a teacher of the student's family."
    )


def _check_reads(teacher: str, kind: str, context: int, student: Policy) -> None:
    if kind != (own := scoring.kind_of(student.network)):
        raise EtudeError(f"The teacher {teacher} is {kind}, and the student {own}. They must be of one kind.")
    if context < student.renderer.context:
        raise EtudeError(
            f"The teacher {teacher} can score {context} tokens, and the student's context holds "
            f"{student.renderer.context}. Set model.context={context}, or less."
        )
