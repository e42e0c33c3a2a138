"""`where=`: the index of metadata, and the rows that a filter passes.

Each top-level value, and each element of a list, is a row of `fields`. A number is stored as itself, so that
ranges can use the index, and anything else as a digest.
"""

from __future__ import annotations

import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from functools import reduce
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from apollia_core.memory.hashes import digest, number
from apollia_core.memory.postings import Rows

Where: TypeAlias = Mapping[str, Any]
_Value: TypeAlias = int | float | bytes

_MAX_VALUES, _MAX_CONDITIONS, _MAX_DEPTH = 10_000, 100, 16
_COMPARISONS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_OPERATORS = ("$eq", "$ne", "$in", "$nin", *_COMPARISONS)
_FIELD = "FROM fields WHERE space = ? AND field = ?"


class _Among(NamedTuple):
    key: str
    values: list[_Value]
    negated: bool


class _Range(NamedTuple):
    key: str
    bounds: dict[str, Any]  # By SQL's operator; all numbers, or all strings.


class Filter(NamedTuple):
    joined_by: Literal["$and", "$or"]
    parts: list[Filter | _Among | _Range]


def fields(metadata: str | None) -> set[tuple[int, _Value]]:
    """What the index holds for an entry's metadata."""
    return {
        (number(key), _stored(element))
        for key, value in (json.loads(metadata) if metadata else {}).items()
        for element in (value if isinstance(value, list) else [value])
        if not isinstance(element, list | dict)
    }


def parse(where: Where | None) -> Filter | None:
    """None for no condition at all."""
    return None if where is None or (isinstance(where, Mapping) and not where) else _Parser().all_of(where, 0)


def passing(connection: sqlite3.Connection, space: int, condition: Filter | _Among | _Range) -> Rows:
    """The namespace's rows that pass, in order, expired ones included."""
    if isinstance(condition, Filter):
        parts = [passing(connection, space, part) for part in condition.parts]
        if condition.joined_by == "$or":
            return _distinct(np.concatenate(parts))
        return reduce(lambda rows, others: rows[is_among(rows, others)], sorted(parts, key=len))
    field = space, number(condition.key)
    if isinstance(condition, _Among):
        found = [select(connection, f"{_FIELD} AND value = ?", *field, value) for value in condition.values]
        rows = _distinct(np.concatenate([np.empty(0, np.int64), *found]))
        if not condition.negated:
            return rows
        every = np.sort(select(connection, "FROM items WHERE space = ?", space))
        return every[~is_among(every, rows)]
    bounds = condition.bounds.values()
    tests = " AND ".join(f"value {operator} ?" for operator in condition.bounds)
    if not isinstance(next(iter(bounds)), str):
        # In SQLite a digest is greater than any number, and 9e999 is infinity.
        ceiling = "" if condition.bounds.keys() & {"<", "<="} else "AND value <= 9e999"
        return _distinct(select(connection, f"{_FIELD} AND {tests} {ceiling}", *field, *bounds))
    clause = (  # Digests have no order, so this reads the metadata of each entry that has the key.
        f"FROM bodies WHERE id IN (SELECT id {_FIELD}) "
        f"AND EXISTS (SELECT 1 FROM json_each(metadata) WHERE key = ? AND type = 'text' AND {tests})"
    )
    return np.sort(select(connection, clause, *field, condition.key, *bounds))


def select(connection: sqlite3.Connection, clause: str, *values: object) -> Rows:
    """A query's ids. As one string they cross into Python several times faster than as rows."""
    (ids,) = connection.execute(f"SELECT group_concat(id) {clause}", values).fetchone()
    return np.fromstring(ids or "", np.int64, sep=",")


def is_among(rows: Rows, ordered: Rows) -> np.typing.NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(rows), np.bool_)
    return np.equal(ordered.take(np.searchsorted(ordered, rows), mode="clip"), rows)


def _distinct(rows: Rows) -> Rows:
    rows = np.sort(rows)
    return np.compress(np.diff(rows, prepend=-1) != 0, rows)


def _stored(value: object) -> _Value:
    if value is None or isinstance(value, str | bool):
        return digest(json.dumps(value), 16)
    if isinstance(value, Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else digest(str(value), 16)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise ValueError(f"where compares strings, finite numbers, booleans and None, not {value!r:.80}")


class _Parser:
    def __init__(self) -> None:
        self._values = self._conditions = 0

    def all_of(self, where: object, depth: int) -> Filter:
        if not isinstance(where, Mapping) or not where:
            raise ValueError(f"where must be a dict of conditions, got {where!r:.80}")
        if depth > _MAX_DEPTH:
            raise ValueError(f"where is nested more than {_MAX_DEPTH} deep")
        parts: list[Filter | _Among | _Range] = []
        for key, value in where.items():
            self._conditions += 1
            if self._conditions > _MAX_CONDITIONS:
                raise ValueError(
                    f"where has more than {_MAX_CONDITIONS} conditions: give a key a list of values"
                )
            if key in ("$and", "$or"):
                if not isinstance(value, list | tuple) or not value:
                    raise ValueError(f"{key} takes a list of conditions, got {value!r:.80}")
                parts.append(Filter(key, [self.all_of(part, depth + 1) for part in value]))
            elif not isinstance(key, str) or key.startswith("$"):
                raise ValueError(f"a key of where is a name in the metadata, $and or $or; got {key!r:.80}")
            elif isinstance(value, Mapping):
                parts += self._operators(key, value)
            else:
                parts.append(self._among(key, value if _is_list(value) else [value], negated=False))
        return Filter("$and", parts)

    def _operators(self, key: str, tests: Mapping[str, Any]) -> Iterator[_Among | _Range]:
        if not tests or tests.keys() - set(_OPERATORS):
            raise ValueError(
                f"the operators for {key!r} are {', '.join(_OPERATORS)}; got {list(tests)!r:.80}"
            )
        bounds: dict[str, Any] = {}
        for operator, value in tests.items():
            if operator in _COMPARISONS:
                bounds[_COMPARISONS[operator]] = value if isinstance(value, str) else _stored(value)
            elif operator in ("$in", "$nin") and not _is_list(value):
                raise ValueError(f"{operator} takes a list, got {value!r:.80}")
            else:
                values = value if operator in ("$in", "$nin") else [value]
                yield self._among(key, values, negated=operator in ("$ne", "$nin"))
        if bounds:
            kinds = set(map(type, bounds.values()))
            if not (kinds == {str} or kinds <= {int, float}):
                raise ValueError(f"the bounds of {key!r} must all be 64-bit numbers, or all be strings")
            yield _Range(key, bounds)

    def _among(self, key: str, values: Any, *, negated: bool) -> _Among:
        self._values += len(values)
        if self._values > _MAX_VALUES:
            raise ValueError(f"where has more than {_MAX_VALUES:,} values")
        return _Among(key, list(set(map(_stored, values))), negated)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset)
