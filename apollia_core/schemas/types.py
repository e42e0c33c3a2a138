"""Reads from a tool's schema which types a value may have, for syntaxes that do not quote strings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from apollia_core.types import JsonSchema, ToolSpec

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def follow(reference: str, root: JsonSchema) -> Any:
    """What a local `$ref` points to. Any other reference allows everything."""
    base, _, pointer = reference.partition("#")
    target: Any = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return {}
    return {} if base or pointer[:1] not in ("", "/") else target


def alternatives(schema: Any, root: JsonSchema) -> list[JsonSchema]:
    """The plain schemas that `schema` chooses between, through references and combinators."""
    found: list[JsonSchema] = []
    followed: set[str] = set()
    pending = [schema]
    while pending:
        node = pending.pop()
        if not isinstance(node, dict):
            found += [{}] if node else []
        elif isinstance(reference := node.get("$ref"), str):
            if reference not in followed:
                followed.add(reference)
                pending.append(_both(follow(reference, root), _without(node, "$ref")))
        elif keyword := next((key for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)), None):
            pending += [_both(_without(node, keyword), option) for option in reversed(node[keyword])]
        elif isinstance(node.get("allOf"), list):
            merged = _without(node, "allOf")
            for part in node["allOf"]:
                if isinstance(part, dict) and isinstance(reference := part.get("$ref"), str):
                    part = {} if reference in followed else follow(reference, root)
                    followed.add(reference)
                merged = _both(merged, part)
            pending.append(merged)
        elif isinstance(node.get("type"), list):
            pending += [node | {"type": name} for name in reversed(node["type"])]
        else:
            found.append(node)
    return found


def _without(schema: JsonSchema, keyword: str) -> JsonSchema:
    return {key: value for key, value in schema.items() if key != keyword}


def _both(first: Any, second: Any) -> JsonSchema:
    first, second = (schema if isinstance(schema, dict) else {} for schema in (first, second))
    merged: JsonSchema = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in first and "required" in second:
        merged["required"] = [*first["required"], *second["required"]]
    return merged


def types_of(schema: Any, root: JsonSchema) -> frozenset[str]:
    types: set[str] = set()
    for option in alternatives(schema, root):
        if "const" in option or "enum" in option:
            types.update(map(type_of, option.get("enum") or [option.get("const")]))
        elif isinstance(name := option.get("type"), str) and name in ANY_TYPE:
            types.add(name)
        else:
            return ANY_TYPE
    return frozenset(types | {"integer"} if "number" in types else types)


def schemas_by_name(tools: Iterable[ToolSpec | Mapping[str, Any]]) -> dict[str, JsonSchema]:
    """Takes `ToolSpec`s, and descriptors in Anthropic's or OpenAI's shape."""
    schemas = {}
    for tool in tools:
        if isinstance(tool, ToolSpec):
            schemas[tool.name] = tool.input_schema
        else:
            function = tool.get("function", tool)
            schemas[function["name"]] = function.get("input_schema") or function.get("parameters") or {}
    return schemas


def parameter_types(schema: JsonSchema, key: str) -> frozenset[str]:
    options = alternatives(schema, schema)
    declared = [option["properties"][key] for option in options if key in option.get("properties", ())]
    others = [option.get("additionalProperties") or True for option in options]
    return types_of({"anyOf": declared or others}, schema)
