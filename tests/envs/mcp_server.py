"""An MCP server with state and with tools that fail."""

import os

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, added = MCPServer("test", log_level="CRITICAL"), []


@server.tool()
def add(amount: int) -> int:
    """Adds to the total."""
    if amount < 0:
        raise ToolError("The amount is negative.")
    added.append(amount)
    return sum(added)


@server.tool()
def variables() -> str:
    """Names the test's variables that the server has."""
    return ",".join(name for name in os.environ if name.startswith("SHOP_"))


@server.tool()
def leave() -> str:
    """Ends the server."""
    os._exit(1)


if __name__ == "__main__":
    server.run()
