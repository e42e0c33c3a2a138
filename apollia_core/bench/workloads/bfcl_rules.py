"""When BFCL counts a reply as right: the rules of its AST evaluation for Python cases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from apollia_core.bench.workloads.bfcl import Case
from apollia_core.types import JsonSchema

Call: TypeAlias = tuple[str, dict[str, Any]]

_OMITTED = ""
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_FOLDED = str.maketrans("'", '"', " ,./-_*^")


def is_right(case: Case, calls: Sequence[Call]) -> bool:
    """Each expected call is made once, in any order, and no other."""
    schemas = {tool["name"]: tool["parameters"] for tool in case.tools}
    unmatched = list(calls)
    for answer in case.answers:
        [(name, accepted)] = answer.items()
        for position, (called, arguments) in enumerate(unmatched):
            if called == name and _arguments_match(arguments, accepted, schemas[name]):
                del unmatched[position]
                break
        else:
            return False
    return not unmatched


def _arguments_match(arguments: dict[str, Any], accepted: dict[str, list[Any]], schema: JsonSchema) -> bool:
    return (
        _has_the_keys(arguments, accepted)
        and set(schema.get("required", ())) <= set(arguments) <= set(schema["properties"])
        and all(
            _value_matches(v, accepted[name], schema["properties"][name]) for name, v in arguments.items()
        )
    )


def _has_the_keys(given: dict[str, Any], accepted: dict[str, list[Any]]) -> bool:
    needed = {name for name, values in accepted.items() if _OMITTED not in values}
    return needed <= set(given) <= set(accepted)


def _value_matches(value: Any, accepted: list[Any], schema: JsonSchema) -> bool:
    declared = _TYPES[schema["type"]]
    if declared is float and type(value) is int:
        value = float(value)
    if not _has_the_type(value, declared, accepted):
        return False
    if declared is list and type(value) is list and not _items_have_the_type(value, accepted, schema):
        return False
    if _type_of(accepted, declared) is not declared:
        return value in accepted  # The answer names a variable where the schema wants a value.
    if declared is dict:
        return any(_object_matches(value, option) for option in accepted)
    if declared is list:
        same = _object_matches if schema["items"]["type"] == "object" else _same
        return any(len(value) == len(option) and all(map(same, value, option)) for option in accepted)
    return any(_same(value, option) for option in accepted)


def _type_of(accepted: list[Any], otherwise: type) -> type:
    return next((type(option) for option in accepted if option != _OMITTED), otherwise)


def _has_the_type(value: Any, declared: type, accepted: list[Any]) -> bool:
    return type(value) in (declared, _type_of(accepted, declared))


def _items_have_the_type(items: list[Any], accepted: list[Any], schema: JsonSchema) -> bool:
    declared = _TYPES[schema["items"]["type"]]
    return any(
        type(option) is not list or all(_has_the_type(item, declared, option) for item in items)
        for option in accepted
    )


def _object_matches(value: Any, accepted: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(accepted, dict)
        and _has_the_keys(value, accepted)
        and all(any(_same(item, option) for option in accepted[name]) for name, item in value.items())
    )


def _same(value: Any, option: Any) -> bool:
    """Strings are compared without case, spaces or common punctuation."""
    if isinstance(value, str) and isinstance(option, str):
        return value.translate(_FOLDED).lower() == option.translate(_FOLDED).lower()
    return bool(value == option)
