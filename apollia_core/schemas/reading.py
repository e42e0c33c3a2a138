"""Rewrites any schema as draft 2020-12 with its references inlined. Everything else reads only that form."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

from apollia_core.schemas.caching import cached_by_size
from apollia_core.schemas.limits import MAX_REFERENCE_DEPTH, MAX_SCHEMA_DEPTH, check_schema_size
from apollia_core.schemas.patterns import parts
from apollia_core.schemas.types import ANY_TYPE, follow, types_of
from apollia_core.types import JsonSchema

_DEFINITIONS = ("$defs", "definitions")
_MAPS = {"properties", "patternProperties", "dependentSchemas", *_DEFINITIONS}
_HOLDERS = {"items", "prefixItems", "contains", "unevaluatedItems", "anyOf", "oneOf", "allOf", "not"}
_HOLDERS |= {"additionalProperties", "propertyNames", "unevaluatedProperties", "if", "then", "else"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_INLINED_SCHEMAS = 2000  # Inlining can double a schema at each level.


def normalised(schema: JsonSchema) -> JsonSchema:
    """A schema that is too large, or not JSON, is a `ValueError`. Whether it is valid is not checked here."""
    check_schema_size(schema)
    try:
        result: JsonSchema = json.loads(_normalised(json.dumps(schema)))
    except TypeError as error:
        raise ValueError(f"the schema is not usable JSON: {error}") from None
    return result


@cached_by_size
def _normalised(text: str) -> str:
    schema = rewritten(json.loads(text), _modernised)
    if '"$ref"' in text:
        _check_reference_depth(schema)
        schema = _inlined(schema)
    return json.dumps(schema)


def rewritten(schema: Any, change: Callable[[JsonSchema], JsonSchema]) -> Any:
    """`schema` with `change` applied to it, and then to each schema inside it."""
    if not isinstance(schema, dict):
        return schema
    return _with_children(change(schema), lambda child: rewritten(child, change))


def subschemas(schema: JsonSchema) -> list[JsonSchema]:
    """`schema` and every schema written inside it."""
    found = [schema]
    for node in found:
        children: list[Any] = []
        _with_children(node, children.append)
        found += [child for child in children if isinstance(child, dict)]
    return found


def _with_children(node: JsonSchema, change: Callable[[Any], Any]) -> JsonSchema:
    result = dict(node)
    for keyword, value in node.items():
        if keyword in _MAPS and isinstance(value, dict):
            result[keyword] = {name: change(child) for name, child in value.items()}
        elif keyword in _HOLDERS:
            result[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
    return result


def _modernised(old: JsonSchema) -> JsonSchema:
    """One level of a schema in drafts 3 to 2019-09, or in OpenAPI 3.0."""
    node = {keyword: value for keyword, value in old.items() if keyword not in ("$schema", "nullable")}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if isinstance(node.get("dependencies"), dict):
        for name, needed in node.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
            node[keyword] = {**node.get(keyword, {}), name: needed}
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(listed := node.get("properties"), dict) and isinstance(node.get("required", []), list):
        marked = [name for name, p in listed.items() if isinstance(p, dict) and p.get("required") is True]
        if marked:
            node["required"] = list(dict.fromkeys([*node.get("required", []), *marked]))
    if isinstance(node.get("pattern"), str):
        node["pattern"] = "".join(parts(node["pattern"]))
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {"".join(parts(pattern)): value for pattern, value in patterns.items()}
    return _or_null(node) if old.get("nullable") is True else node


def _or_null(node: JsonSchema) -> JsonSchema:
    if node.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        outer = {key: value for key, value in node.items() if key in _NOTES or key in _DEFINITIONS}
        return outer | {"anyOf": [{k: v for k, v in node.items() if k not in outer}, {"type": "null"}]}
    for keyword, null in (("type", "null"), ("enum", None)):
        if keyword in node:
            options = node[keyword] if isinstance(node[keyword], list) else [node[keyword]]
            node[keyword] = options if null in options else [*options, null]
    return node


def _children(node: JsonSchema, root: JsonSchema) -> Iterator[JsonSchema]:
    found: list[Any] = [follow(node["$ref"], root)] if isinstance(node.get("$ref"), str) else []
    _with_children(node, found.append)
    return (child for child in found if isinstance(child, dict) and child)


def _check_reference_depth(root: JsonSchema) -> None:
    """The validator follows references by recursion in compiled code, where a full stack is a crash."""
    depths = {id(root): 1}
    path = [(root, _children(root, root))]
    while path:
        node, children = path[-1]
        if (child := next(children, None)) is None:
            path.pop()
            if depths[id(node)] > MAX_REFERENCE_DEPTH:
                raise ValueError(
                    f"the schema is nested more than {MAX_REFERENCE_DEPTH} levels deep through $ref"
                )
            child, node = node, path[-1][0] if path else node
        elif id(child) not in depths:
            depths[id(child)] = 1
            path.append((child, _children(child, root)))
            continue
        depths[id(node)] = max(depths[id(node)], depths[id(child)] + 1)


def _inlined(root: JsonSchema) -> JsonSchema:
    """A reference stays if it is recursive or leads elsewhere. All stay if the result is too large."""
    room, is_needed = _INLINED_SCHEMAS, False

    def inline(node: Any, within: tuple[str, ...], depth: int) -> Any:
        nonlocal room, is_needed
        if not isinstance(node, dict):
            return node
        if (room := room - bool(within)) < 0 or 2 * depth > MAX_SCHEMA_DEPTH or (depth and "$id" in node):
            raise OverflowError
        reference = node.get("$ref")
        rest = {key: value for key, value in node.items() if key not in ("discriminator", *_DEFINITIONS)}
        rest = _with_children(rest, lambda child: inline(child, within, depth + 1))
        if isinstance(reference, str):
            target = follow(reference, root)
            if reference in within or target is root or target is None:
                is_needed = True
                return rest
            del rest["$ref"]
            rest["allOf"] = [inline(target, (*within, reference), depth + 1), *rest.get("allOf", ())]
        match rest.get("allOf"):
            case [dict(only)] if rest.keys() <= {"allOf", *_NOTES} or _adds_nothing(rest, only):
                return only | {key: value for key, value in rest.items() if key != "allOf"}
        return rest

    try:
        result: JsonSchema = inline(root, (), 0)
    except OverflowError:
        return root
    return result | {key: root[key] for key in _DEFINITIONS if is_needed and key in root}


def _adds_nothing(outer: JsonSchema, inner: JsonSchema) -> bool:
    return all(key in _NOTES or key == "allOf" or inner.get(key) == value for key, value in outer.items())


def with_plain_types(schema: JsonSchema) -> JsonSchema:
    """For readers that know neither `anyOf` nor `$ref`: each value has a `type`, and null is `nullable`."""

    def plain(node: JsonSchema) -> JsonSchema:
        if isinstance(node.get("type"), str) or (names := types_of(node, schema)) == ANY_TYPE:
            return node
        keyword = "oneOf" if "oneOf" in node else "anyOf"
        options = [
            option for option in node.get(keyword, ()) if option not in ({"type": "null"}, True, False)
        ]
        if len(options) == 1:
            node = options[0] | {key: value for key, value in node.items() if key != keyword}
        elif any(option.keys() - {"type"} for option in options):
            choices = json.dumps(options, ensure_ascii=False)
            node = node | {"description": f"{node.get('description', '')} One of: {choices}".lstrip()}
        shown = sorted(names - {"null"} - ({"integer"} if "number" in names else set()))
        node = node | ({"type": shown if len(shown) > 1 else shown[0]} if shown else {})
        return node | {"nullable": True} if "null" in names else node

    result: JsonSchema = rewritten(schema, plain)
    return result
