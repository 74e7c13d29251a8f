"""The JSON of `/v1/completions`, in both directions.

The fields are vLLM's. What vLLM has no field for, such as blocks and traces, travels under the key `etude`.
"""

import base64
import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from pydantic_core import to_jsonable_python

from etude.core.blocks import Denoising
from etude.core.decoding import COMMON_KEYS, Decoding
from etude.core.errors import EtudeError
from etude.core.needs import Predictions
from etude.core.protocols import Generation, Request
from etude.core.records import Finish
from etude.core.replay import Routes, Support, Supports, support_of

Json = dict[str, Any]

TRACES: dict[str, type] = {kind.__name__: kind for kind in (Denoising, Predictions, Supports)}
"""The extras that a generation can carry. An answer can name no other type."""
LEAST_LOGPROB = -9999.0
"""vLLM's floor, since JSON has no infinity."""

_REQUEST = TypeAdapter(Request)


class Extension(BaseModel):
    model_config = ConfigDict(extra="forbid")

    request: Json = {}
    """The rest of a `Request`."""
    decoding: Json = {}
    """The rest of its `Decoding`."""
    ended: list[int] = []
    """Episodes whose caches can go."""


class CompletionRequest(BaseModel):
    """A request, as far as etude uses vLLM's. Other fields are refused, since they would do nothing."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    prompt: list[Annotated[int, Field(ge=0)]] = Field(min_length=1)
    max_tokens: int = 16
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: Annotated[int, Field(ge=0)] | None = None
    stop_token_ids: list[int] | None = None
    # These are spelt out, so that a checkpoint's or a server's own defaults cannot shape the sampling.
    ignore_eos: Literal[True] = True
    repetition_penalty: Literal[1] = 1
    presence_penalty: Literal[0] = 0
    frequency_penalty: Literal[0] = 0
    watermarking: Literal[False] = False
    logprobs: Literal[0] = 0
    return_token_ids: Literal[True] = True
    return_weight_versions: Literal[True] = True
    etude: Extension = Extension()

    def request(self, default_seed: int) -> Request:
        decoding = Decoding.parse(self.etude.decoding | self.model_dump(include=COMMON_KEYS))
        seed = default_seed if self.seed is None else self.seed
        own = {"prompt": self.prompt, "decoding": decoding, "seed": seed}
        return _REQUEST.validate_python(self.etude.request | own)


def request_body(request: Request, model: str | None, stops: Collection[int], room: int | None) -> Json:
    """The body of a request. `room` caps `max_tokens`, since vLLM refuses one that could outgrow the context."""
    common = request.decoding.model_dump(include=COMMON_KEYS)
    common["max_tokens"] = min(request.decoding.max_tokens, room or request.decoding.max_tokens)
    body = CompletionRequest(model=model, prompt=list(request.prompt), seed=request.seed, **common)
    return body.model_dump(exclude={"etude"}) | {"stop_token_ids": sorted(stops)}


def support_fields(decoding: Decoding, vocabulary: int) -> Json:
    """Has vLLM list the likeliest tokens at each draw. Those that it ruled out have `LEAST_LOGPROB`.

    Its own `--return-sampling-mask` is of no use here, since a server started so refuses greedy evaluation.
    """
    return {"logprobs": listed_logprobs(decoding, vocabulary), "return_tokens_as_token_ids": True}


def listed_logprobs(decoding: Decoding, vocabulary: int) -> int:
    """vLLM keeps every token that ties with the k-th, as is common in bfloat16, so twice as many are asked for."""
    return min(2 * decoding.top_k, vocabulary)


def extension(request: Request, ended: Collection[int]) -> Json:
    """The `etude` key of a request's body."""
    return {
        "request": _REQUEST.dump_python(request, mode="json", exclude={"prompt", "decoding", "seed", "watch"}),
        "decoding": {key: getattr(request.decoding, key) for key in request.decoding.diffusion_keys()},
        "ended": list(ended),
    }


def choice(generation: Generation, text: str, label: Callable[[int], str]) -> Json:
    """An answer's `choices[0]`."""
    spans, start = [], 0
    for version, run in itertools.groupby(generation.versions):
        end = start + len(list(run))
        spans.append({"version": label(version), "start": start, "end": end})
        start = end
    traces = {kind.__name__: trace for kind, trace in generation.extras.items()}
    own: Json = {"passes": generation.passes}
    if traces:
        own["traces"] = to_jsonable_python(traces, bytes_mode="base64", fallback=_bounds)
    if Denoising in generation.extras:  # a canvas's length does not tell which limit it met
        own["finish"] = generation.finish
    return {
        "index": 0,
        "text": text,
        "token_ids": generation.tokens,
        "logprobs": {"token_logprobs": [max(logprob, LEAST_LOGPROB) for logprob in generation.logprobs]},
        "finish_reason": "stop" if generation.finish is Finish.STOP else "length",
        "weight_versions": spans,
        "etude": own,
    }


def generation(choice: Mapping[str, Any], request: Request, version: Callable[[str], int]) -> Generation:
    """The inverse of `choice`. A malformed one raises `ValueError`, `TypeError` or `LookupError`."""
    if choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ended by '{choice['finish_reason']}'")
    tokens = tuple(map(int, choice["token_ids"]))
    logprobs = list(map(float, choice["logprobs"]["token_logprobs"]))
    versions: list[int] = []
    for span in choice["weight_versions"]:
        versions += [version(span["version"])] * (min(span["end"], len(tokens)) - span["start"])
    if not 0 < len(tokens) == len(logprobs) == len(versions):
        raise ValueError(f"it has {len(tokens)} tokens, {len(logprobs)} log-probs and {len(versions)} versions")
    limit = Finish.MAX_TOKENS if len(tokens) >= request.decoding.max_tokens else Finish.CONTEXT_FULL
    own = choice.get("etude", {})
    finish = Finish(own.get("finish", Finish.STOP if choice["finish_reason"] == "stop" else limit))
    extras = {TRACES[name]: _revive(TRACES[name], trace) for name, trace in own.get("traces", {}).items()}
    if request.records_supports:
        if Supports not in extras:
            extras[Supports] = Supports(tuple(map(_listed_support, choice["logprobs"]["top_logprobs"])))
        if (count := len(extras[Supports].each)) != len(tokens):
            raise ValueError(f"it has {len(tokens)} tokens, and says what truncation kept for {count}")
    return Generation(tokens, logprobs, versions, finish, own.get("passes", len(tokens)), extras)


def routes(choice: Mapping[str, Any], layers: Sequence[int], length: int) -> Routes:
    """The experts of `length` tokens, in the layers that have a router. vLLM gives a row for the dense ones too."""
    if not choice.get("routed_experts"):
        raise EtudeError("model.replay_routing needs the experts. Start vLLM with --enable-return-routed-experts.")
    experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))  # [tokens, layers, chosen]
    if len(experts) != length:
        raise ValueError(f"it has the experts of {len(experts)} tokens, where {length} were fed")
    if experts.shape[1] != len(layers):
        experts = experts[:, layers]
    return Routes(tuple(token.tobytes() for token in experts.astype(np.int16)))


def _listed_support(likeliest: Mapping[str, float]) -> Support:
    kept = (name for name, logprob in dict(likeliest).items() if logprob > LEAST_LOGPROB)
    return support_of([int(name.removeprefix("token_id:")) for name in kept])


def _bounds(span: range) -> tuple[int, int]:
    return span.start, span.stop


def _revive(kind: Any, value: Any) -> Any:
    """A trace, or a part of one, by its type hints. pydantic would do this but for ranges."""
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return kind(**{name: _revive(_hints(kind)[name], field) for name, field in value.items()})
    if kind is bytes:
        return base64.urlsafe_b64decode(value)
    if get_origin(kind) is tuple:
        inner = get_args(kind)[0]
        return tuple(value if inner in (int, float) else (_revive(inner, item) for item in value))
    return kind(*value) if kind is range or hasattr(kind, "_fields") else value


_hints = functools.cache(get_type_hints)
