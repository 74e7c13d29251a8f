"""Middleware for a vLLM that etude starts: every route needs the key, where vLLM itself guards only `/v1`.

Its other routes can replace the weights and call any method of a worker. This file is imported in vLLM's environment,
through PYTHONPATH, so it stands alone in its folder and imports nothing of etude.
"""

import hmac
import os

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_allowed = scope["type"] == "lifespan" or hmac.compare_digest(offered, self._expected)
        await (self._app if is_allowed else JSONResponse({"error": "Unauthorized"}, 401))(scope, receive, send)
