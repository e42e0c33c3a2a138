"""Bounds the validator's work before it starts, since it cannot be interrupted and holds the GIL.

References can make it check one value against one schema exponentially often. Counting those visits, by
schema and with multiplicities, takes polynomial time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from apollia_core.schemas.limits import MAX_CHECKS, MAX_REFERENCE_DEPTH
from apollia_core.schemas.types import follow
from apollia_core.types import JsonSchema

_Visits: TypeAlias = dict[int, tuple[JsonSchema, int]]  # by a schema's id: the schema, and how often
_ON_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")


class Work:
    def __init__(self, root: JsonSchema, nodes: Iterable[JsonSchema]) -> None:
        self._root = root
        self._named = {
            prefix + node[keyword]: node
            for node in nodes
            for keyword, prefix in (("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#"))
            if isinstance(node.get(keyword), str)
        }

    def of(self, value: Any, schemas: Iterable[JsonSchema] = ()) -> int:
        """The most checks that `value` can take against `schemas`, or the root. Too many is a ValueError."""
        total = 0
        pending = [(value, _merged((schema, 1) for schema in schemas or [self._root]))]
        while pending:
            value, wave = pending.pop()
            reached: list[tuple[JsonSchema, int]] = []
            for _ in range(MAX_REFERENCE_DEPTH + 1):
                if not wave:
                    break
                reached += wave.values()
                if (total := total + sum(times for _, times in wave.values())) > MAX_CHECKS:
                    raise ValueError(f"the schema's references would take more than {MAX_CHECKS:,} checks")
                wave = _merged((other, times) for node, times in wave.values() for other in self._also(node))
            else:
                raise ValueError("the schema refers to itself, with no property or item in between")
            parts = value.items() if isinstance(value, dict) else ()
            for key, part in enumerate(value) if isinstance(value, list) else parts:
                visits = _merged((inner, times) for node, times in reached for inner in _inside(node, key))
                pending.append((part, visits))
        return total

    def _also(self, node: JsonSchema) -> Iterator[Any]:
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(reference := node.get(keyword), str):
                base, _, rest = reference.partition("#")
                yield self._named.get(f"#{rest}") or follow(
                    f"#{rest}", self._named.get(base, self._root if not base else {})
                )
        for keyword in _ON_SAME_VALUE:
            yield from _listed(node.get(keyword))
        yield from _mapped(node, "dependentSchemas").values()


def _inside(node: JsonSchema, key: str | int) -> Iterator[Any]:
    if isinstance(key, int):
        yield from _listed(node.get("prefixItems"))[key : key + 1] or [node.get("items")]
        yield from (node.get("contains"), node.get("unevaluatedItems"))
    else:
        yield _mapped(node, "properties").get(key, node.get("additionalProperties"))
        yield from _mapped(node, "patternProperties").values()
        yield from (node.get("propertyNames"), node.get("unevaluatedProperties"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _mapped(node: JsonSchema, keyword: str) -> dict[str, Any]:
    return found if isinstance(found := node.get(keyword), dict) else {}


def _merged(visits: Iterable[tuple[Any, int]]) -> _Visits:
    merged: _Visits = {}
    for node, times in visits:
        if isinstance(node, dict) and node:
            merged[id(node)] = (node, times + merged.get(id(node), (node, 0))[1])
    return merged
