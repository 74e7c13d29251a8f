"""vLLM's routes, and `/score_views` for a teacher, over a `Worker`."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from etude.core.errors import EtudeError
from etude.inference.remote.scoring import ScoreRequest, kind_of
from etude.inference.remote.wire import CompletionRequest, Json
from etude.inference.remote.worker import PauseMode, RefusedError, Worker

LARGEST_BODY = 2**24
"""Bytes: a prompt of some two million tokens."""

Handler = Callable[[Worker, Request], Awaitable[Json]]


class _Pause(BaseModel):
    mode: PauseMode = "abort"


class _Adapter(BaseModel):
    lora_name: str
    lora_path: Path
    load_inplace: bool = False


class _Reload(BaseModel):
    method: Literal["reload_weights"]
    weights_path: Path = Field(validation_alias=AliasPath("kwargs", "weights_path"))


class _Label(BaseModel):
    new_version: str


class _Ids(BaseModel):
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]]


async def _health(worker: Worker, request: Request) -> Json:
    return {}


async def _version(worker: Worker, request: Request) -> Json:
    return {"version": version("etude"), "etude": True}


async def _models(worker: Worker, request: Request) -> Json:
    held = [worker.policy] if worker.policy else []
    cards = [{"id": worker.name, "max_model_len": own.renderer.context, "kind": kind_of(own.network)} for own in held]
    return {"object": "list", "data": cards}


async def _score(worker: Worker, request: Request) -> Json:
    return {"logprobs": await worker.score(ScoreRequest.model_validate_json(await _body(request)))}


async def _detokenize(worker: Worker, request: Request) -> Json:
    return {"prompt": worker.held_policy().renderer.spell(_Ids.model_validate_json(await _body(request)).tokens)}


async def _complete(worker: Worker, request: Request) -> Json:
    completion = asyncio.create_task(worker.complete(CompletionRequest.model_validate_json(await _body(request))))
    hang_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([completion, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not completion.done():
            raise ClientDisconnect
        return {"object": "text_completion", "model": worker.name, "choices": [completion.result()]}
    finally:
        completion.cancel()
        hang_up.cancel()


async def _pause(worker: Worker, request: Request) -> Json:
    await worker.pause(_Pause.model_validate(dict(request.query_params)).mode)
    return {"status": "paused"}


async def _resume(worker: Worker, request: Request) -> Json:
    worker.resume()
    return {"status": "resumed"}


async def _is_paused(worker: Worker, request: Request) -> Json:
    return {"is_paused": worker.pause_mode is not None}


async def _reset_cache(worker: Worker, request: Request) -> Json:
    return {"success": True}  # no cache here outlives its weights


async def _load_adapter(worker: Worker, request: Request) -> Json:
    adapter = _Adapter.model_validate_json(await _body(request))
    if adapter.lora_name == worker.name and not adapter.load_inplace:
        raise EtudeError(f"The adapter '{adapter.lora_name}' is loaded already. Set load_inplace.")
    await worker.load(adapter.lora_path, adapter.lora_name)
    return {}


async def _reload(worker: Worker, request: Request) -> Json:
    folder = _Reload.model_validate_json(await _body(request)).weights_path
    await worker.load(folder, worker.name or str(folder))
    return {"results": [None]}


async def _relabel(worker: Worker, request: Request) -> Json:
    worker.relabel(_Label.model_validate_json(await _body(request)).new_version)
    return {"success": True, "new_version": worker.label}


async def _weight_info(worker: Worker, request: Request) -> Json:
    return {"weight_version": worker.label}


ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", "/health"): _health,
    ("GET", "/version"): _version,
    ("GET", "/v1/models"): _models,
    ("POST", "/v1/completions"): _complete,
    ("POST", "/score_views"): _score,
    ("POST", "/detokenize"): _detokenize,
    ("POST", "/pause"): _pause,
    ("POST", "/resume"): _resume,
    ("GET", "/is_paused"): _is_paused,
    ("POST", "/reset_prefix_cache"): _reset_cache,
    ("POST", "/v1/load_lora_adapter"): _load_adapter,
    ("POST", "/collective_rpc"): _reload,
    ("POST", "/update_weight_version"): _relabel,
    ("GET", "/weight_info"): _weight_info,
}


def application(worker: Worker, token: str | None) -> Starlette:
    def endpoint(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            try:
                _admit(request, None if handler is _health else token)
                return JSONResponse(await handler(worker, request))
            except ValidationError as error:
                faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
                return _refusal(EtudeError("; ".join(faults)))
            except EtudeError as error:
                return _refusal(error)
            except ClientDisconnect:
                return Response(status_code=499)

        return respond

    return Starlette(routes=[Route(path, endpoint(each), methods=[method]) for (method, path), each in ROUTES.items()])


def _admit(request: Request, token: str | None) -> None:
    if "origin" in request.headers:  # a web page can send requests to loopback, where there may be no token
        raise RefusedError(403, "Requests from a browser are refused.")
    offered = request.headers.get("authorization", "")
    if token and not hmac.compare_digest(offered.encode(), f"Bearer {token}".encode()):
        raise RefusedError(401, "The token is missing or wrong.")


async def _body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise RefusedError(413, f"A request may hold {LARGEST_BODY} bytes.")
    return body


def _refusal(error: EtudeError) -> Response:
    status = error.status if isinstance(error, RefusedError) else 400
    return JSONResponse({"error": {"message": str(error), "type": type(error).__name__, "code": status}}, status)
