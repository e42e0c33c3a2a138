"""Reads from a schema which plain schemas, and which types, a value may have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from apollia_core.types import JsonSchema, ToolSpec

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_NUMBERS = frozenset({"integer", "number"})
_MOST_STEPS = 20_000  # Choices inside `allOf` multiply.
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
    """What a local `$ref` points to. None for any other reference."""
    base, _, pointer = reference.partition("#")
    target: Any = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return None if base or pointer[:1] not in ("", "/") else target


def alternatives(schema: Any, root: JsonSchema) -> list[JsonSchema]:
    """The plain schemas that `schema` chooses between, through references and combinators.

    Together they allow all that it does, and more only where keywords cannot be merged.
    """
    found: list[JsonSchema] = []
    # What is merged so far, the schemas still to merge in, and the references that were followed.
    pending: list[tuple[JsonSchema, tuple[Any, ...], frozenset[str]]] = [({}, (schema,), frozenset())]
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        merged, rest, followed = pending.pop()
        if not rest:
            names = merged.get("type")
            found += [merged | {"type": name} for name in names] if isinstance(names, list) else [merged]
            continue
        node, rest = rest[0], rest[1:]
        if not isinstance(node, dict):
            pending += [] if node is False else [(merged, rest, followed)]
        elif isinstance(reference := node.get("$ref"), str):
            target = None if reference in followed else follow(reference, root)
            pending.append((merged, (target, _without(node, "$ref"), *rest), followed | {reference}))
        elif isinstance(node.get("allOf"), list):
            pending.append((merged, (_without(node, "allOf"), *node["allOf"], *rest), followed))
        elif keyword := next((key for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)), None):
            common = _without(node, keyword)
            pending += [(merged, (common, option, *rest), followed) for option in reversed(node[keyword])]
        else:
            pending.append((_both(merged, node), rest, followed))
    return [{}]


def _without(schema: JsonSchema, keyword: str) -> JsonSchema:
    return {key: value for key, value in schema.items() if key != keyword}


def _both(first: JsonSchema, second: JsonSchema) -> JsonSchema:
    merged = first | second
    for keyword in first.keys() & second.keys():
        one, other = first[keyword], second[keyword]
        if keyword == "properties":
            merged[keyword] = (
                one | other | {name: {"allOf": [one[name], other[name]]} for name in one.keys() & other}
            )
        elif keyword == "items":
            merged[keyword] = {"allOf": [one, other]}
        elif keyword == "required":
            merged[keyword] = [*one, *other]
        elif keyword == "enum":
            merged[keyword] = [value for value in one if value in other]
        elif keyword == "type":
            one, other = ({names} if isinstance(names, str) else set(names) for names in (one, other))
            is_integer = one | other >= {"integer", "number"} and one & _NUMBERS and other & _NUMBERS
            merged[keyword] = sorted(one & other | ({"integer"} if is_integer else set()))
        elif keyword.startswith(("min", "exclusiveMin", "max", "exclusiveMax")):
            merged[keyword] = (max if "min" in keyword.lower() else min)(one, other)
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
