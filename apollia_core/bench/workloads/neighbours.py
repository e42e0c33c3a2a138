"""Requests that could hold up others: each is too slow to check, compile or read in one piece."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from apollia_core.types import JsonSchema

BACKTRACKING = r"^(?!\s)(\w+\s?)+$"


def doubling(
    levels: int, twice: Callable[[JsonSchema], JsonSchema] = lambda part: {"allOf": [part, part]}
) -> JsonSchema:
    """Each level refers twice to the next."""
    definitions = {f"d{level}": twice({"$ref": f"#/$defs/d{level + 1}"}) for level in range(levels)}
    return {"$defs": definitions | {f"d{levels}": {"const": 1}}, "$ref": "#/$defs/d0"}


def lookaheads(fields: int, salt: int = 0) -> JsonSchema:
    properties = {
        f"f{salt}_{n}": {"type": "string", "pattern": rf"^(?!x{n})\w{{1,{n + 1}}}$"} for n in range(fields)
    }
    return {"type": "object", "properties": properties}


def _plain(schema: JsonSchema) -> dict[str, Any]:
    return {"schema": schema, "describe_schema": False, "max_tokens": 5}


# From a number that makes each request new, its options.
BAD_OPTIONS: dict[str, Callable[[int], dict[str, Any]]] = {
    "backtracking pattern": lambda n: _plain(
        {"enum": ["a" * (40 + n % 9) + "!", "a"], "pattern": BACKTRACKING}
    ),
    "doubling references": lambda n: _plain(doubling(24 + n % 9)),
    "300 lookaheads": lambda n: _plain(lookaheads(300, n)),
    "forced text": lambda n: _plain({"type": "string", "pattern": f"^a{{{10**8 + n}}}$"}),
    "700,000 stop strings": lambda n: {"stop": [f"{i:x}" for i in range(700_000)], "max_tokens": 5},
    "4 MB schemas": lambda n: _plain({"type": 5, "title": f"{n}" + "x" * 4_000_000}),
}
