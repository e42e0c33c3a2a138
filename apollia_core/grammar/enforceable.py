"""Fits a JSON Schema to what llguidance can enforce."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from apollia_core.types import JsonSchema

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMA_HOLDERS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_SKELETON = {"type", "properties", "required", "items", "anyOf", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", "x-guidance"}
_COMBINATORS = {"anyOf", "oneOf", "allOf", "$ref"}


def rewritten(schema: Any, change: Callable[[JsonSchema], JsonSchema]) -> Any:
    """`schema` with `change` applied to it and to each schema inside it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(change(schema))
    for keyword, value in result.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            result[keyword] = {name: rewritten(item, change) for name, item in value.items()}
        elif keyword in _SCHEMA_HOLDERS:
            result[keyword] = rewritten(value, change)
    return result


def closed(schema: JsonSchema) -> JsonSchema:
    """Forbid keys that an object does not list: a model that may invent them does, and nothing is forced."""
    extends = False

    def inspect(node: JsonSchema) -> JsonSchema:
        nonlocal extends
        extends |= len(node.get("allOf", ())) > 1 or ("properties" in node and bool(_COMBINATORS & set(node)))
        return {keyword: value for keyword, value in node.items() if keyword not in _ANNOTATIONS}

    def close(node: JsonSchema) -> JsonSchema:
        listed = node.get("properties")
        if not isinstance(listed, dict) or not (listed or node is bare) or "minProperties" in node:
            return node
        if not set(node.get("required", ())) <= set(listed):
            return node
        return {"additionalProperties": False} | node

    bare: JsonSchema = rewritten(schema, inspect)
    # Where one object is described in several parts, each part's keys are extra to the others.
    return bare if extends else rewritten(bare, close)


def relaxed(
    schema: JsonSchema, compiles: Callable[[JsonSchema], bool]
) -> tuple[JsonSchema | None, list[str]]:
    """The most of `schema` that compiles, or None if nothing does, and the keywords left out."""
    optional: dict[str, None] = {}

    def label(keyword: str, value: Any) -> str:
        return f"{keyword} {value}" if keyword in ("pattern", "format", "$ref") else keyword

    def collect(node: JsonSchema) -> JsonSchema:
        optional.update({label(*item): None for item in node.items() if item[0] not in _SKELETON})
        return node

    def without(dropped: Sequence[str]) -> JsonSchema:
        def drop(node: JsonSchema) -> JsonSchema:
            kept = {keyword: value for keyword, value in node.items() if label(keyword, value) not in dropped}
            if "oneOf" in node and "oneOf" in dropped:
                kept.setdefault("anyOf", node["oneOf"])
            if "patternProperties" in node and "patternProperties" in dropped:
                kept.pop("additionalProperties", None)
            return kept

        result: JsonSchema = rewritten(schema, drop)
        return result

    def needed(dropped: list[str], suspects: list[str]) -> list[str]:
        """Which of `suspects` must go as well as `dropped`, found by halving."""
        if compiles(without(dropped)):
            return []
        if len(suspects) == 1:
            return suspects
        half = len(suspects) // 2
        first = needed(dropped + suspects[half:], suspects[:half])
        return first + needed(dropped + first, suspects[half:])

    rewritten(schema, collect)
    if not compiles(without(list(optional))):
        return None, list(optional)
    dropped = needed([], list(optional))
    return without(dropped), dropped
