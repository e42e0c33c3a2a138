"""Rules for the values that a schema allows: in JSON, or in a dialect's own notation for arguments."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from apollia_core.grammar import strings
from apollia_core.grammar.lark import ANYTHING, Rules, compiles, text
from apollia_core.grammar.numbers import number
from apollia_core.grammar.strings import Spelling, Unenforceable
from apollia_core.schemas.formats import FORMATS
from apollia_core.schemas.limits import MAX_FORCED_CHARACTERS, MAX_SCHEMA_DEPTH
from apollia_core.schemas.patterns import least_length
from apollia_core.schemas.types import ANY_TYPE, alternatives, type_of
from apollia_core.schemas.validation import validator_for
from apollia_core.toolcalls.dialects import Syntax
from apollia_core.toolcalls.writing import field_key, write_json, write_value
from apollia_core.types import JsonSchema

_TRACKED_KEYS = 64  # A rule's parameter has that many bits.
_OPTIONAL_ITEMS = 8  # of a tuple
_MOST_REMAINDERS = 1000  # that `multipleOf` may have: each is a state of the lexer
_LONGEST_USUAL = 200  # characters of a constant
_BARE_KEY = r"/[A-Za-z_][A-Za-z0-9_]{0,99}/"
_CONDITIONAL = {"if", "dependentSchemas"}  # They may allow keys that `properties` does not list.
_UNENFORCED = {"not", "uniqueItems", "contains", "dependentRequired", "unevaluatedItems", *_CONDITIONAL}
_NUMBER_KEYWORDS = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

Member = Callable[
    [str, Any], list[str]
]  # From a key's terminal and a value's schema, the ways to write both.


class Json:
    """Where a method returns no rule, or None, no value fits."""

    spellings: tuple[Spelling, ...] = (strings.JSON,)
    space = " "  # usually, after a comma or a colon

    def __init__(self, rules: Rules, root: JsonSchema) -> None:
        self._rules, self._root = rules, root
        self._values: dict[str, str | None] = {}
        self._depth = 0
        self._comma = f'"," {rules.gap(self.space)}'

    def arguments(self) -> str | None:
        return self.value({"type": "object"} | self._root)

    def value(self, schema: Any) -> str | None:
        identity = json.dumps(schema)
        if identity not in self._values:
            name = self._values[identity] = self._rules.reserve()
            self._depth += 1
            if self._depth > MAX_SCHEMA_DEPTH:
                raise ValueError(
                    f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep through $ref"
                )
            found = [rule for option in self._options(schema) for rule in self._typed(option) if rule]
            self._depth -= 1
            # Recursion may have named an impossible value. And references can multiply the usual text, which
            # is computed in one piece up to the next choice.
            is_choice = not found or (self._rules.usual and isinstance(schema, dict) and "$ref" in schema)
            self._rules.define(name, [*dict.fromkeys(found), *['"\\u0000"'] * is_choice])
            self._values[identity] = name if found else None
        return self._values[identity]

    def name(self, name: str) -> str:
        _check_forced(len(name))
        if self._rules.usual and len(name) > _LONGEST_USUAL:
            return self._string({})
        if self._rules.usual and self.spellings[0].quote == '"':
            return self._rules.terminal(text(write_json(name)))
        return self._quoted(lambda spelling: spelling.exactly(name))

    def _options(self, schema: Any) -> list[JsonSchema]:
        options = alternatives(schema, self._root)
        for option in options:
            self._rules.unenforced |= dict.fromkeys(sorted(option.keys() & _UNENFORCED))
        return options

    def _typed(self, schema: JsonSchema) -> Iterator[str | None]:
        if (constants := _constants(schema)) is not None:
            _check_forced(max((len(value) for value in constants if isinstance(value, str)), default=0))
            yield from map(self._constant, constants)
            return
        for kind in [schema["type"]] if "type" in schema else sorted(ANY_TYPE - {"integer"}):
            if kind == "string":
                yield self._string(schema)
            elif kind == "object":
                yield self._object(schema)
            elif kind == "array":
                yield self._array(schema)
            elif kind in ("boolean", "null"):
                yield from map(self._constant, [True, False] if kind == "boolean" else [None])
            elif kind in ("integer", "number"):
                yield self._number(schema | {"type": kind})

    def _constant(self, value: Any) -> str | None:
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            return self._object(
                {"properties": properties, "required": [*value], "additionalProperties": False}
            )
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._array({"prefixItems": items, "minItems": len(value), "items": False})
        if isinstance(value, str):
            return self.name(value)
        if isinstance(value, float) and value.is_integer():
            return self._rules.terminal(f'"{value!r}" | "{int(value)}"')
        return self._word(value)

    def _word(self, value: bool | float | None) -> str:
        return text(write_json(value))

    def _number(self, schema: JsonSchema) -> str | None:
        if "multipleOf" in schema:
            digits = Decimal(str(schema["multipleOf"])).as_tuple().digits
            if int("".join(map(str, digits))) <= _MOST_REMAINDERS and compiles(
                rule := f"%json {json.dumps({k: schema[k] for k in _NUMBER_KEYWORDS if k in schema})}"
            ):
                return self._rules.rule(rule)
            self._rules.unenforced["multipleOf"] = None
        return self._rules.terminal(number(schema, is_integer=schema["type"] == "integer"))

    def _string(self, schema: JsonSchema) -> str:
        return self._quoted(lambda spelling: self._characters(schema, spelling))

    def _quoted(self, inside: Callable[[Spelling], str]) -> str:
        spellings = self.spellings[: 1 if self._rules.usual else None]
        return self._rules.terminal(
            " | ".join(f"{text(s.quote)} ({inside(s)}) {text(s.quote)}" for s in spellings)
        )

    def _characters(self, schema: JsonSchema, spelling: Spelling) -> str:
        if self._rules.usual:
            return self._rules.terminal(spelling.any())
        conditions = [spelling.any(int(schema.get("minLength", 0)), schema.get("maxLength"))]
        known = FORMATS.get(schema.get("format", ""))
        for pattern in filter(None, [known and f"^(?:{known.pattern})$", schema.get("pattern")]):
            _check_forced(max(least_length(pattern), int(schema.get("minLength", 0))))
            is_enforced = False
            with suppress(Unenforceable):
                condition, is_exact = spelling.matching(pattern)
                if compiles(condition):
                    conditions.append(condition)
                    is_enforced = is_exact
            if not is_enforced:
                self._rules.unenforced[f"pattern {pattern}"] = None
        if len(conditions) > 1 and not schema.keys() & {"minLength", "maxLength"}:
            del conditions[0]
        return self._rules.terminal(" & ".join(conditions))

    def _array(self, schema: JsonSchema) -> str | None:
        gap, least, most = self._rules.gap(), int(schema.get("minItems", 0)), schema.get("maxItems")
        listed = list(map(self.value, schema.get("prefixItems", ())))[:most]
        other = self.value(schema.get("items", True)) if most is None or most > len(listed) else None
        if None in listed:
            listed, other = listed[: listed.index(None)], None
        if other and not listed:
            listed = [other]
        if least > len(listed) and not other:
            return None
        rest = ""
        if other and most != len(listed):
            more = 0 if self._rules.usual else max(least - len(listed), 0)
            counts = f"{more},{'' if most is None else int(most) - len(listed)}"
            rest = f"({self._comma} {other} {gap}){{{counts}}}"
        items = [f"{self._comma if index else ''} {item} {gap}" for index, item in enumerate(listed)]
        if len(items) > least + _OPTIONAL_ITEMS:  # Each would be a nested rule.
            self._rules.unenforced["prefixItems"] = None
            items, rest = items[: least + _OPTIONAL_ITEMS], f"({self._comma} {self.value(True)} {gap})*"
        for item in reversed(items[least:]):
            rest = self._rules.rule(f"{item} {rest}") + "?"
        rest = " ".join([*items[:least], rest])
        return f'"[" {gap} {rest} "]"'

    def _object(self, schema: JsonSchema) -> str | None:
        members = self._members(schema, self._key, self._field, self._comma)
        return None if members is None else f'"{{" {self._rules.gap()} {members} "}}"'

    def _key(self, schema: JsonSchema) -> str:
        found = [
            rule for option in self._options(schema) for rule in self._typed(option | {"type": "string"})
        ]
        return self._rules.terminal(" | ".join(filter(None, found)))

    def _field(self, key: str, schema: Any, colon: str = ":") -> list[str]:
        gap, value = self._rules.gap, self.value(schema)
        return (
            [f'{key} {gap()} "{colon}" {gap(self.space if colon == ":" else "")} {value} {gap()}']
            if value
            else []
        )

    def _members(
        self, schema: JsonSchema, key: Callable[[JsonSchema], str], member: Member, comma: str
    ) -> str | None:
        """The listed keys in any order, each at most once, and others only where the schema asks for them."""
        required, properties = dict.fromkeys(schema.get("required", ())), schema.get("properties", {})
        patterns, extra = schema.get("patternProperties", {}), schema.get("additionalProperties")
        if extra is None:  # Left free to invent a key, a model misspells one that is listed.
            is_closed = bool(properties) or (
                "properties" in self._root and properties == self._root["properties"]
            )
            extra = not is_closed or bool(schema.keys() & _CONDITIONAL)
        unlisted = (
            {"anyOf": list(patterns.values())} if patterns else schema.get("additionalProperties", True)
        )
        names, written = [], {}
        for name in dict.fromkeys([*properties, *required]):
            names.append(key({"const": name}))
            if ways := member(names[-1], properties.get(name, unlisted)):
                written[name] = self._rules.either(ways)
            elif name in required:
                return None
        others = []
        for pattern, value in [*patterns.items(), (None, extra)]:
            free = key({"pattern": pattern} if pattern else schema.get("propertyNames", {}))
            free = (
                self._rules.terminal(f"{free} & ~({' | '.join(names)})")
                if names and value is not False
                else free
            )
            others += member(free, value)
        other = self._rules.either(others) if others else ""
        least, most = int(schema.get("minProperties", 0)), schema.get("maxProperties")
        if not written:
            counts = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
            more = "" if most == 1 else f"({comma} {other}){{{counts}}}"
            return f"({other} {more}){'' if least else '?'}" if other and most != 0 else ""
        if least > len(required) or most is not None:
            self._rules.unenforced["minProperties and maxProperties"] = None
        if (self._rules.ordered and required) or len(required) > _TRACKED_KEYS:
            return self._in_order(written, required, other, comma)
        return self._in_any_order(written, required, other, comma)

    def _in_order(self, written: dict[str, str], required: dict[str, None], other: str, comma: str) -> str:
        """One flat rule. llguidance follows nested ones by recursion, and a full stack is a crash."""
        members, has_begun = [], False
        for name, rule in written.items():
            if name in required:
                members.append(f"{comma * has_begun} {rule}")
                has_begun = True
            else:
                members.append(f"({comma} {rule})?" if has_begun else f"({rule} {comma})?")
        return self._rules.rule(" ".join(members) + (f" ({comma} {other})*" if other else ""))

    def _in_any_order(
        self, written: dict[str, str], required: dict[str, None], other: str, comma: str
    ) -> str:
        """The rules' parameter has a bit for each key that has been written. The required ones come first."""
        ordered = [written[name] for name in sorted(written, key=lambda name: name not in required)]
        tracked, repeatable = ordered[:_TRACKED_KEYS], [*ordered[_TRACKED_KEYS:], *filter(None, [other])]
        one, after = self._rules.reserve(), self._rules.reserve()
        options = [f"{rule} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(tracked)]
        self._rules.define(f"{one}::_", [*options, *(f"{rule} {after}::_" for rule in repeatable)])
        is_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        has_room = "" if repeatable else f" %if not(is_ones([0:{len(tracked)}]))"
        self._rules.define(f"{after}::_", [f'""{is_complete}', f"{comma} {one}::_{has_room}"])
        return self._rules.either([f"{one}::0x0", *([] if required else [""])])


class _Bare(Json):
    """A notation whose keys, or some of them, have no quotes."""

    def __init__(self, rules: Rules, root: JsonSchema, syntax: Syntax) -> None:
        super().__init__(rules, root)
        self._syntax = syntax

    def _bare_key(self, schema: JsonSchema) -> str:
        return text(schema["const"]) if "const" in schema else _BARE_KEY

    def _word(self, value: bool | float | None) -> str:
        """The parser reads both JSON's and Python's, and templates write either."""
        words = [write_value(self._syntax, value), write_json(value), repr(value)]
        return self._rules.terminal(
            " | ".join(map(text, dict.fromkeys(words[: 1 if self._rules.usual else 3])))
        )

    def _raw(self, schema: JsonSchema, ending: str) -> str:
        """Unescaped text and the `ending` after it, whose tag the text cannot hold."""
        unended = f"~({ANYTHING} {text(ending.strip())} {ANYTHING})"
        return self._rules.until(f"({self._characters(schema, strings.RAW)} & {unended}) {text(ending)}")


class Keywords(_Bare):
    """`key="value", n=1`"""

    def arguments(self) -> str | None:
        self.spellings = tuple(sorted(strings.PYTHON.values(), key=lambda s: s.quote != self._syntax.quote))
        found = [
            self._members(
                option, self._bare_key, lambda key, value: self._field(key, value, "="), self._comma
            )
            for option in self._options(self._root)
        ]
        return _either(
            self._rules, [None if rule is None else f"{self._rules.gap()} {rule}" for rule in found]
        )


class Fields(_Bare):
    """`{key:<quote>value<quote>,n:1}`"""

    space = ""

    def _key(self, schema: JsonSchema) -> str:
        bare = text(field_key(schema["const"])) if "const" in schema else _BARE_KEY
        return self._rules.terminal(
            bare if self._rules.usual else f"{bare} | {Json(self._rules, self._root)._key(schema)}"
        )

    def _object(self, schema: JsonSchema) -> str | None:
        ordered = sorted(schema.get("properties", {}).items(), key=lambda item: item[0].lower())
        return super()._object(schema | {"properties": dict(ordered)})  # as Gemma's template writes them

    def _constant(self, value: Any) -> str | None:
        return text(write_value(self._syntax, value)) if isinstance(value, str) else super()._constant(value)

    def _string(self, schema: JsonSchema) -> str:
        return f"{text(self._syntax.quote)} {self._raw(schema, self._syntax.quote)}"


class Parameters(_Bare):
    """A pair of tags around each value. A string is raw, and a container is JSON."""

    def arguments(self) -> str | None:
        self._json = Json(self._rules, self._root)
        found = [self._members(o, self._bare_key, self._parameter, "") for o in self._options(self._root)]
        return _either(self._rules, found)

    def _parameter(self, key: str, schema: Any) -> list[str]:
        opening, _, ending = self._syntax.parameter.partition("$value")
        gap, ending = self._rules.gap(ending[len(ending.rstrip()) :]), ending.rstrip()
        ways = []
        for option in self._options(schema):
            kind = option.get("type", "string")
            constants: Any = {"boolean": [True, False], "null": [None]}.get(kind)
            values: list[tuple[bool, str | None]] = []
            if (constants := _constants(option) or constants) is not None:
                for constant in constants:
                    if isinstance(constant, str):
                        _check_forced(len(constant))
                        values.append((True, text(constant + ending)))
                    else:
                        rule = self._json._constant if isinstance(constant, dict | list) else self._word
                        values.append((False, f"{rule(constant)} {text(ending)}"))
            elif kind == "string":
                values = [(True, self._raw(option, ending))]
            else:
                values = [(False, (inner := self._json.value(option)) and f"{inner} {text(ending)}")]
            for is_string, value in values:
                before, _, after = opening.replace("$is_string", write_json(is_string)).partition("$key")
                if value:
                    ways.append(
                        f"{self._rules.terminal(f'{text(before)} {key} {text(after)}')} {value} {gap}"
                    )
        return ways


def arguments(rules: Rules, syntax: Syntax, schema: JsonSchema) -> str | None:
    notation = {"keywords": Keywords, "fields": Fields, "parameters": Parameters}.get(syntax.notation)
    return (notation(rules, schema, syntax) if notation else Json(rules, schema)).arguments()


def _check_forced(characters: int) -> None:
    if characters > MAX_FORCED_CHARACTERS:
        raise ValueError(f"a schema dictates a string of more than {MAX_FORCED_CHARACTERS:,} characters")


def _either(rules: Rules, options: list[str | None]) -> str | None:
    possible = [option for option in options if option is not None]
    return rules.either(possible) if possible else None


def _constants(schema: JsonSchema) -> list[Any] | None:
    """Those that its other keywords allow too."""
    if (listed := [schema["const"]] if "const" in schema else schema.get("enum")) is None:
        return None
    others = {
        key: value for key, value in schema.items() if key.startswith(("min", "max", "exclusive", "pattern"))
    }
    if not others and all(schema.get("type", kind) == kind for kind in map(type_of, listed)):
        return list(listed)
    fits = validator_for(others | ({"type": schema["type"]} if "type" in schema else {})).is_valid
    return list(filter(fits, listed))
