"""An MCP server, whose tools the model calls (`pip install 'etude[mcp]'`). Each episode starts one of its own.

etude eval MODEL task.name=agent task.mcp="python examples/own_mcp_server.py" task.test=examples/own_mcp_server.jsonl
"""

from typing import Literal

from mcp.server import MCPServer

PRICES = {"apple": 3, "bread": 7, "cheese": 12}
server, basket = MCPServer("shop", log_level="ERROR"), []


@server.tool()
def buy(item: Literal["apple", "bread", "cheese"]) -> int:
    """Puts one item in the basket, and tells what the whole basket costs."""
    basket.append(item)
    return sum(PRICES[own] for own in basket)


if __name__ == "__main__":
    server.run()
