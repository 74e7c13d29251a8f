"""Tools of your own: typed functions, which the model may call before it answers.

etude eval MODEL task.name=agent task.tools=examples/own_tools.py:TOOLS task.test=examples/own_tools.jsonl

The same task settings train. Tools run in the trainer's process, so never let one execute what the model wrote.
"""

from typing import Literal

PRICES = {"apple": 3, "bread": 7, "cheese": 12}


def price(item: Literal["apple", "bread", "cheese"]) -> int:
    """Looks up what one of an item costs.

    Args:
        item: As the basket names it.
    """
    return PRICES[item]


def basket(row: dict) -> dict[str, int]:
    """Lists how many of each item the customer has."""
    return row["basket"]  # `row` is the problem's own, and the model neither sees nor gives it


TOOLS = [price, basket]
