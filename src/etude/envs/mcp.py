"""The tools of an MCP server, which is started by a command or found at an address."""

import asyncio
import contextlib
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from etude.core.environment import Call, Limits, Observation, Tool
from etude.core.errors import EtudeError, require_extra, without_secrets
from etude.core.records import Row, Tokens, Verdict
from etude.core.settings import Settings, several
from etude.core.threads import run_blocking
from etude.data.http import Address, KeyVariable, key_in, new_client
from etude.envs.tools import FunctionTool, Toolbox

if TYPE_CHECKING:
    from mcp import Client

LISTING_SECONDS = 120.0


class McpServer(Settings):
    command: str | None = None
    """Starts a server that speaks on its standard input and output. It is split as a shell would, and run by none."""
    variables: Annotated[tuple[KeyVariable, ...], BeforeValidator(several)] = ()
    """The names of environment variables that the command gets, beside a few such as `PATH` and `HOME`."""
    url: Address | None = None
    """Or the address of a server that speaks streamable HTTP."""
    key_variable: KeyVariable | None = None
    """The environment variable that holds that server's bearer token."""

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if bool(shlex.split(self.command or "")) == bool(self.url):
            raise ValueError("needs either a command or a url.")
        if self.variables if self.url else self.key_variable:
            raise ValueError("variables go with a command, and key_variable with a url.")
        return self

    def list_tools(self) -> list[Tool]:
        require_extra("mcp", "mcp")
        if unset := [name for name in self.variables if name not in os.environ]:
            raise EtudeError(f"task.mcp names the environment variable {unset[0]}, which is not set.")
        if not (tools := run_blocking(self._list_tools())):
            raise EtudeError("task.mcp: the server has no tools.")
        return tools

    @contextlib.asynccontextmanager
    async def connect(self, seconds: float | None) -> AsyncIterator["Client"]:
        """A session of its own and, for a command, a process of its own. `seconds` is the wait for each answer."""
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        try:
            async with contextlib.AsyncExitStack() as stack:
                if self.url:
                    http = new_client(self.url, key_in(self.key_variable), LISTING_SECONDS)
                    http.timeout.read = None  # A tool may take long, and the session has its own limit.
                    transport = streamable_http_client(self.url, http_client=await stack.enter_async_context(http))
                else:
                    program, *words = shlex.split(self.command or "")
                    variables = {name: os.environ[name] for name in self.variables}
                    start = StdioServerParameters(command=program, args=words, env=variables)
                    transport = stdio_client(start, sys.__stderr__ or sys.stderr)  # A notebook's own is not a file.
                yield await stack.enter_async_context(Client(transport, read_timeout_seconds=seconds))
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise EtudeError(
                without_secrets(f"task.mcp: the server failed. {type(cause).__name__}: {cause}")
            ) from error

    async def _list_tools(self) -> list[Tool]:
        async with self.connect(LISTING_SECONDS) as client, asyncio.timeout(LISTING_SECONDS):
            pages = [await client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=cursor))
        return [as_tool(own.name, own.description, own.input_schema) for page in pages for own in page.tools]


def as_server(given: Any) -> Any:
    """Text is an address or a command."""
    if not isinstance(given, str):
        return given
    return {"url" if given.startswith(("http://", "https://")) else "command": given}


def as_tool(name: str, description: str | None, schema: Row) -> Tool:
    """Chat templates expect `properties` even of a tool without arguments."""
    return Tool(name, description or "", {"type": "object", "properties": {}, **schema})


def result_text(content: Sequence[Row], structured: object = None) -> str:
    """A result's blocks as text. The model is only told of an image or a sound."""
    texts = [block.get("resource", block).get("text", block.get("uri", f"[{block['type']}]")) for block in content]
    return "\n".join(texts) if texts or structured is None else json.dumps(structured, ensure_ascii=False)


class McpToolbox(Toolbox):
    """A server's tools beside any functions. Each episode has its own session, so none sees another's state."""

    def __init__(
        self,
        server: McpServer,
        served: Sequence[Tool],
        functions: Sequence[FunctionTool],
        row: Row,
        limits: Limits,
        judge: Callable[[str, Tokens], Verdict],
    ) -> None:
        super().__init__(functions, row, limits, judge)
        self._server, self._served, self.tools = server, {tool.name for tool in served}, [*self.tools, *served]

    async def __aenter__(self) -> Self:
        self._connection = self._server.connect(self._seconds)
        self._client = await self._connection.__aenter__()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        # The client reports a lost connection by cancelling this task. Any other error is not the server's.
        is_cancelled = isinstance(exception[1], asyncio.CancelledError)
        await self._connection.__aexit__(*(exception if is_cancelled else (None, None, None)))

    async def call(self, call: Call) -> Observation:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        if call.name not in self._served:
            return await super().call(call)
        try:
            result = await self._client.call_tool(call.name, dict(call.arguments))
        except MCPError as error:
            if error.code == CONNECTION_CLOSED:
                raise EtudeError(f"task.mcp: the server went away during a call of {call.name}.") from error
            return Observation(without_secrets(str(error)), failed=True)  # Some servers refuse bad arguments so.
        text = result_text([block.model_dump(mode="json") for block in result.content], result.structured_content)
        return Observation(without_secrets(text) if result.is_error else text, failed=result.is_error)
