"""Calls reasoning-gym's generators and scorers, in worker processes.

There a scorer can be stopped, and sets have a fixed order, so every process of a run makes the same problems.
"""

import ast
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from etude.core.records import Row
from etude.sandbox.workers import LimitError, Workers

SECONDS = 5.0
"""The CPU time in which an answer must be scored."""

# These scorers pass the answer to `eval` or to sympy's `parse_expr`. Both would run any code in it.
READ_BY_EVAL = frozenset({"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"})
READ_BY_SYMPY = frozenset(
    {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
)
# These do so with the entry's answer or a field of its metadata, which a file of rows or a data set's config can fill.
ENTRY_FIELDS = {
    "bitwise_arithmetic": "problem",
    "intermediate_integration": "integrand",
    "number_sorting": "answer",
    "polynomial_multiplication": "answer",
    "simple_integration": "integrand",
}
_NUMBERS = re.compile(r"(?:0x[0-9a-f]+|[0-9\s+*<>()\[\],.'\"-])*+")
_GRID = re.compile(r"[0-9A-Z_\s-]*")
_FORMULA = re.compile(r"(?:[0-9A-Za-z\s+*/^(),-]|\.(?=[0-9]))*+")
_FUNCTION = re.compile(r"a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|cbrt|[Aa]bs|pi|Rational")

_WORKER = "etude.verifiers.reasoning_gym_worker"
_generators = Workers(f"{_WORKER}:generate", size=1, seconds=3600, memory=16 << 30)
_scorers = Workers(f"{_WORKER}:score", size=min(os.cpu_count() or 1, 8), seconds=SECONDS, memory=4 << 30)


def generate(name: str, config: Mapping[str, Any], seed: int, size: int) -> list[dict[str, Any]]:
    """Up to `size` entries of a data set. Raises `ValueError` for a name or settings that it refuses."""
    entries: list[dict[str, Any]] | str = _generators(name, config, seed, size)
    if isinstance(entries, str):
        raise ValueError(entries)
    return entries


def score(name: str, config: Mapping[str, Any], answer: str, entry: Row) -> float:
    """What `score_answer` gives, or 0 for an answer that is code, or takes too long."""
    check_entry(name, entry)
    if name == "game_of_life_halting":  # Its scorer compares `bool` of two texts, and so pays for any answer.
        return float(answer.lower() == entry["answer"].lower())
    if not is_inert(name, answer):
        return 0.0
    try:
        return float(_scorers(name, json.dumps(config), answer, dict(entry)))
    except LimitError:
        return 0.0


def check_entry(name: str, entry: Row) -> None:
    """Raises `ValueError` if the scorer would run part of the entry as code."""
    if field := ENTRY_FIELDS.get(name):
        text = (entry if field == "answer" else entry["metadata"])[field]
        if not (is_inert(name, text) if name in READ_BY_SYMPY else _NUMBERS.fullmatch(text)):
            raise ValueError(f"{name} evaluates '{field}', which may hold only numbers or a formula in single letters.")


def is_inert(name: str, answer: str) -> bool:
    """Whether the data set's scorer can do nothing with the answer but compute a value."""
    if name in READ_BY_SYMPY:  # With no strings or attributes, only the functions that it names can be reached.
        names = re.findall(r"[A-Za-z][A-Za-z0-9]*[A-Za-z][0-9]*", answer)
        return bool(_FORMULA.fullmatch(answer)) and all(map(_FUNCTION.fullmatch, names))
    if name in READ_BY_EVAL and not _GRID.fullmatch(answer):
        try:
            ast.literal_eval(answer)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return False
    return True
