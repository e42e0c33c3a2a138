"""Writes a dialect and its tools as a grammar in llguidance's Lark syntax.

Markup has fixed whitespace, the same that the dialect writes in history. So llguidance can force it,
and the next prompt repeats the tokens that were generated.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from apollia_core.schemas.types import ANY_TYPE, alternatives
from apollia_core.toolcalls.dialects import Dialect, Syntax, pieces
from apollia_core.toolcalls.writing import field_key, write_json, write_value
from apollia_core.types import JsonSchema

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NUMBER_KEYWORDS = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("type", "minLength", "maxLength", "pattern", "format")
_ANYTHING = "/(?s:.*)/"
_SPACE = r"/\s*/"
_SHORT_SPACE = r"/[ \n]{1,2}/?"
_SOME_WORDS = r"/\s?\w(?s:.*)/"
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,99}/"
_SINGLE_QUOTED = r"""/[^'\\\x00-\x1f]|\\['"\\nrt]/"""
_WORDS = {"id": "/[a-zA-Z0-9]{9}/", "index": "/[0-9]{1,4}/"}


def _text(literal: str) -> str:
    return write_json(literal).replace("\x7f", "\\u007f") if literal else ""


class Rules:
    """A grammar being written. Equal rules are shared."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._recursive: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        lines = [f"{name}{attribute}: {body}" for (body, attribute), name in self._names.items()]
        lines += [f"{name}: {body}" for name, body in self._recursive.items()]
        return "\n".join(["%llguidance {}", f"start: {start}", *lines])

    def rule(self, body: str, attribute: str = "") -> str:
        return self._names.setdefault((body, attribute), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault((body, " "), f"T{len(self._names)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(option or '""' for option in options))

    def until(self, body: str) -> str:
        """A lexeme that ends as soon as it matches, even inside a token."""
        return self.rule(self.terminal(body), "[lazy]")

    def reserve(self) -> str:
        name = f"n{len(self._recursive)}"
        self._recursive[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._recursive[name] = body

    def json(self, schema: JsonSchema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}")


def reply_grammar(
    dialect: Dialect,
    syntaxes: Sequence[Syntax],
    tools: Mapping[str, JsonSchema],
    *,
    answer: JsonSchema | None,
    unsayable: Collection[str],
    call_required: bool,
    parallel: bool,
    reasoning_open: bool,
    may_reason: bool,
) -> str:
    """The grammar of a whole reply: perhaps reasoning, then calls, an `answer` or free prose."""
    rules = Rules()
    is_free = answer is None and not call_required
    is_header = bool(dialect.answer_header)
    options = [_section(rules, syntax, tools, is_free, parallel, is_header) for syntax in syntaxes if tools]
    if is_free and unsayable:
        markers = " | ".join(map(_text, sorted(unsayable)))
        options.append(rules.terminal(f"{_ANYTHING} & ~({_ANYTHING} ({markers}) {_ANYTHING})"))
    elif is_free:
        options.append(_ANYTHING)
    elif answer is not None and not call_required:
        options.append(f"{_text(dialect.answer_header)} {rules.json(answer)}")
    body = rules.either(options)
    opener, closer = dialect.reasoning
    thought = rules.until(f"{_ANYTHING} {_text(closer)}")
    after = f"{thought} {'' if is_free or is_header else _SHORT_SPACE} {body}"
    if reasoning_open:
        return rules.grammar(after)
    if may_reason:
        opening = rules.until(f"{'' if is_header else _SHORT_SPACE} {_text(opener)}")
        return rules.grammar(f"{body} | {opening} {after}")
    return rules.grammar(body)


def arguments_grammar(syntax: Syntax, schema: JsonSchema) -> str:
    rules = Rules()
    return rules.grammar(_Arguments(rules, syntax, schema).rule() or '""')


def answer_grammar(schema: JsonSchema) -> str:
    rules = Rules()
    return rules.grammar(rules.json(schema))


def _section(
    rules: Rules,
    syntax: Syntax,
    tools: Mapping[str, JsonSchema],
    is_free: bool,
    parallel: bool,
    is_header: bool,
) -> str:
    """One or more calls. In free prose they start where their opener does."""
    pattern = syntax.call.replace("$object", f'{{"name": "$name", "{syntax.arguments_key}": $json}}')
    pattern = pattern.replace("$keywords", "($keywords)")
    lead, _, rest = pattern.partition("$name")
    (after_name, first_slot), *others = pieces(rest)
    endings = {}  # keyed by a tool's name with the markup that follows it
    for name, schema in tools.items():
        slots = _WORDS | {"": ""}
        arguments = _Arguments(rules, syntax, schema).rule()
        ending = [slots.get(first_slot, arguments)]
        ending += [f"{_text(literal)} {slots.get(slot, arguments)}" for literal, slot in others]
        written = write_json(name)[1:-1] if syntax.notation == "object" else name
        endings[written + after_name] = " ".join(ending)
    named = rules.either(f"{_text(name)} {ending}" for name, ending in endings.items())
    tail = _text(syntax.close)
    if parallel and syntax.separator is not None:
        tail = f"({_text(syntax.separator + lead)} {named})* {tail}"
    head = syntax.open + lead
    if not is_free:
        return f"{_text(head)} {named} {tail}"
    if syntax.is_bare:  # Prose can start the same way, until it names a tool.
        firsts = {rules.until(f"{_SPACE} {_text(head + name)}"): end for name, end in endings.items()}
        return f"{rules.either(map(' '.join, firsts.items()))} {tail}"
    trigger = head if is_header else head[: head.index(syntax.opener) + len(syntax.opener)]
    start = rules.until(f"{_ANYTHING} {_text(trigger)}")
    calls = f"{start} {_text(head[len(trigger) :])} {named} {tail}"
    if not syntax.open.endswith("["):
        return calls
    # An empty list is how these models decline. They then owe the user some words.
    return f"{calls} | {start} {_text(syntax.open[len(trigger) :] + syntax.close)} {_SOME_WORDS}"


class _Arguments:
    """One tool's arguments. llguidance turns a schema into JSON; the other notations are written here."""

    def __init__(self, rules: Rules, syntax: Syntax, schema: JsonSchema) -> None:
        self._rules, self._syntax, self._root = rules, syntax, schema
        self._is_python = syntax.notation == "keywords"
        self._comma = _text(", " if self._is_python else ",")
        self._values: dict[str, str] = {}

    def rule(self) -> str:
        if self._syntax.notation in ("object", "json"):
            return self._rules.json(self._root)
        options = alternatives(self._root, self._root)
        if self._syntax.notation == "fields":
            return self._rules.either(map(self._object, options))
        if self._is_python:
            return self._rules.either(self._members(o, self._keyword, self._comma) for o in options)
        return self._rules.either(self._members(option, self._parameter, "") for option in options)

    def _members(self, schema: JsonSchema, member: Callable[[str | None, Any], str], comma: str) -> str:
        """The listed keys in order, optional ones perhaps left out; any keys if none is listed."""
        required = schema.get("required", ())
        listed = dict.fromkeys(required, True) | schema.get("properties", {})
        keys = [
            *schema.get("properties", {}),
            *(k for k in required if k not in schema.get("properties", {})),
        ]
        if not keys:
            if (extra := schema.get("additionalProperties", True)) is False:
                return ""
            one = self._rules.rule(member(None, extra))
            return f"({one} ({comma} {one})*)?"
        if self._syntax.notation == "fields":
            keys.sort(key=str.lower)  # as Gemma's template writes them
        first = later = ""  # the rest of the members, before and after one has been written
        for key in reversed([key for key in keys if listed[key] is not False]):
            one = f"{member(key, listed[key])} {later}"
            first = self._rules.either([one] if key in required else [one, first])
            later = self._rules.either([f"{comma} {one}"] if key in required else [f"{comma} {one}", later])
        return first

    def _keyword(self, key: str | None, schema: Any) -> str:
        return f"{_ANY_KEY if key is None else _text(key)} {_text('=')} {self._value(schema)}"

    def _field(self, key: str | None, schema: Any) -> str:
        if self._is_python:
            name = self._string({}) if key is None else _text(write_value(self._syntax, key))
            return f"{name} {_text(': ')} {self._value(schema)}"
        return f"{_ANY_KEY if key is None else _text(field_key(key))} {_text(':')} {self._value(schema)}"

    def _object(self, schema: JsonSchema) -> str:
        return f"{_text('{')} {self._members(schema, self._field, self._comma)} {_text('}')}"

    def _value(self, schema: Any) -> str:
        identity = json.dumps(schema)
        if identity not in self._values:
            name = self._values[identity] = self._rules.reserve()
            options = alternatives(schema, self._root) or [{}]
            self._rules.define(name, " | ".join(rule for option in options for rule in self._typed(option)))
        return self._values[identity]

    def _typed(self, schema: JsonSchema) -> Iterator[str]:
        if (constants := _constants(schema)) is not None:
            yield from (_text(write_value(self._syntax, value)) for value in constants)
            return
        for kind in [schema["type"]] if schema.get("type") in ANY_TYPE else sorted(ANY_TYPE - {"integer"}):
            if kind == "string":
                yield self._string(schema)
            elif kind == "object":
                yield self._object(schema)
            elif kind == "array":
                yield self._array(schema)
            elif kind in ("boolean", "null"):
                yield from self._typed({"enum": [True, False] if kind == "boolean" else [None]})
            else:
                yield self._rules.json(_only(schema, _NUMBER_KEYWORDS) | {"type": kind})

    def _array(self, schema: JsonSchema) -> str:
        if "prefixItems" in schema:
            items = f" {self._comma} ".join(map(self._value, schema["prefixItems"]))
        elif (most := schema.get("maxItems")) == 0:
            items = ""
        else:
            item, least = self._value(schema.get("items", True)), schema.get("minItems", 0)
            others = f"({self._comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            items = f"({item} {'' if most == 1 else others}){'' if least else '?'}"
        return f"{_text('[')} {items} {_text(']')}"

    def _string(self, schema: JsonSchema) -> str:
        quote = _text(self._syntax.quote)
        if not self._is_python:
            return f"{quote} {self._raw(schema, self._syntax.quote)}"
        if self._syntax.quote == '"':
            return self._rules.json(_only(schema, _STRING_KEYWORDS) | {"type": "string"})
        return self._rules.terminal(f"{quote} {_SINGLE_QUOTED}{_length(schema)} {quote}")

    def _raw(self, schema: JsonSchema, ending: str) -> str:
        """Unescaped text and the `ending` after it, whose tag the text cannot hold."""
        conditions = [f"/(?s:.{_length(schema)})/", f"~({_ANYTHING} {_text(ending.strip())} {_ANYTHING})"]
        if (pattern := schema.get("pattern", "")).startswith("^") and pattern.endswith("$"):
            conditions.append(f"/{regex_to_lark(pattern[1:-1], 'dw')}/")
        return self._rules.until(f"({' & '.join(conditions)}) {_text(ending)}")

    def _parameter(self, key: str | None, schema: Any) -> str:
        opening, _, ending = self._syntax.parameter.partition("$value")
        options = []
        for option in alternatives(schema, self._root) or [{}]:
            if (constants := _constants(option)) is not None:
                values = [
                    (isinstance(v, str), _text(write_value(self._syntax, v) + ending)) for v in constants
                ]
            elif option.get("type", "string") == "string":
                values = [(True, self._raw(option, ending))]
            elif option["type"] in ("boolean", "null"):  # Qwen's templates write these as Python does.
                words = ("null", "None") if option["type"] == "null" else ("true", "false", "True", "False")
                values = [(False, _text(word + ending)) for word in words]
            else:
                definitions = _only(self._root, ("$defs", "definitions"))
                values = [(False, f"{self._rules.json(definitions | option)} {_text(ending)}")]
            for is_string, value in values:
                before, _, after = opening.replace("$is_string", write_json(is_string)).partition("$key")
                if key is None:
                    options.append(f"{_text(before)} {_ANY_KEY} {_text(after)} {value}")
                else:
                    options.append(f"{_text(before + key + after)} {value}")
        return self._rules.either(options)


def _constants(schema: JsonSchema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum") or None


def _only(schema: JsonSchema, keywords: Iterable[str]) -> JsonSchema:
    return {keyword: schema[keyword] for keyword in keywords if keyword in schema}


def _length(schema: JsonSchema) -> str:
    return f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
