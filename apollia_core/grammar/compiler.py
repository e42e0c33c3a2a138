"""Compiles a request's tools and schema into a grammar for one vocabulary, with llguidance."""

from __future__ import annotations

import functools
import json
import logging
import textwrap
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from apollia_core.grammar.constraint import Constraint
from apollia_core.grammar.lark import LIMITS, Rules
from apollia_core.grammar.patterns import as_rule
from apollia_core.grammar.replies import Shape, reply_grammar
from apollia_core.grammar.values import Json, arguments
from apollia_core.grammar.worker import Workers
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.builder import Prompt
from apollia_core.schemas.caching import weight
from apollia_core.schemas.validation import validator_for
from apollia_core.toolcalls.dialects import Dialect, Syntax
from apollia_core.types import JsonSchema, Pattern, Request

_REFUSED_MARKER_LENGTH = 6  # A marker that takes several tokens is stopped early.
_KEPT, _KEPT_CHARACTERS = 64, 2 << 20  # grammars, and the size of their schemas
_LARGE_CHARACTERS = 1 << 18  # about 500 tools

_Key: TypeAlias = tuple[Shape, str]

logger = logging.getLogger("apollia_core.grammar")


class NotCompiled(Exception):
    """The grammar is not among those kept."""


class _Tokens:
    """The vocabulary as llguidance takes it.

    A dialect's markers are given as their text, so one grammar serves whether a vocabulary has a token
    for a marker or spells it out. Other control tokens are given as special, which no grammar allows.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, markers: frozenset[str]) -> None:
        self._vocabulary, self._markers = vocabulary, markers
        self.eos_token_id = min(vocabulary.end_tokens, default=0)
        self.tokens = list(vocabulary.pieces)
        control = {m.token for text, m in vocabulary.markers.items() if m.is_control and text not in markers}
        for token in control | vocabulary.end_tokens:
            self.tokens[token] = b"\xff" + self.tokens[token]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("only text")  # This is how llguidance asks whether to pass bytes.
        tokens = []
        for index, part in enumerate(self._vocabulary.marker_pattern.split(text)):
            if index % 2 == 0:
                tokens += self._vocabulary.tokenize_continuation(part)
            elif part in self._markers:
                tokens.append(self._vocabulary.markers[part].token)
            else:
                tokens += [
                    t for half in (part[0], part[1:]) for t in self._vocabulary.tokenize_continuation(half)
                ]
        return tokens


class Grammars:
    """Compiles grammars for one vocabulary and keeps the recent ones. Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, workers: Workers | None = None) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()  # held only for moments
        self._tokenizers: dict[frozenset[str], LLTokenizer] = {}
        self._making_tokenizer = threading.Lock()
        self._kept: OrderedDict[_Key, list[LLMatcher]] = OrderedDict()  # least recently used first
        self._compiling: WeakValueDictionary[_Key, threading.Semaphore] = WeakValueDictionary()
        self._workers = workers

    @functools.cached_property
    def _visible(self) -> NDArray[np.uint8]:
        return np.packbits([not piece.isspace() for piece in self._vocabulary.pieces], bitorder="little")

    def constraint(self, request: Request, prompt: Prompt, *, may_compile: bool = True) -> Constraint | None:
        """None if the reply is free. Raises ValueError for a schema that cannot be used."""
        tools = {
            tool.name: tool.input_schema
            for tool in request.tools
            if request.tool_choice in ("auto", "required", tool.name)
        }
        call_required = request.tool_choice not in ("auto", "none")
        if call_required and not tools:
            raise ValueError(f"tool_choice={request.tool_choice!r} matches none of the tools")
        is_held = request.schema is not None or request.pattern is not None
        if not request.tools and not is_held:
            return None
        dialect = prompt.dialect
        shape = Shape(
            dialect,
            tuple(self._syntaxes(dialect)[: 1 if call_required and not dialect.answer_header else None]),
            tuple(sorted(self._unsayable(dialect, prompt.forbidden))),
            call_required,
            request.parallel_tool_calls and request.tool_choice in ("auto", "required"),
            prompt.reasoning_open,
            prompt.may_reason,
            is_exact=request.pattern is not None,
        )
        pattern = request.pattern and astuple(request.pattern)
        try:
            matcher, *usual = self._matchers(
                (shape, json.dumps([tools, request.schema, pattern])), may_compile
            )
        except RecursionError:
            raise ValueError("a schema is nested too deeply") from None
        constraint = Constraint(matcher, usual, self._vocabulary, self._visible, shape.closing)
        if is_held and not call_required:
            for token in self._vocabulary.tokenize_continuation(prompt.begun) if prompt.begun else ():
                if not constraint.allows(token):
                    raise ValueError(
                        "the last message is the assistant's, and does not begin a reply that fits"
                    )
                constraint.advance(token)
        return constraint

    def _matchers(self, key: _Key, may_compile: bool) -> list[LLMatcher]:
        if copies := self._copies(key):
            return copies
        if not may_compile:
            raise NotCompiled
        with self._lock:
            turn = self._compiling.setdefault(key, threading.Semaphore())
        with turn:  # Requests that arrive together with the same tools wait for one compilation.
            if copies := self._copies(key):
                return copies
            compile_, is_large = functools.partial(self._compile, *key), weight(key[1]) > _LARGE_CHARACTERS
            matchers = self._workers.call(compile_, is_large) if self._workers else compile_()
            with self._lock:
                self._kept[key] = matchers
                size = sum(weight(schemas) for _, schemas in self._kept)
                while len(self._kept) > _KEPT or (size > _KEPT_CHARACTERS and len(self._kept) > 1):
                    size -= weight(self._kept.popitem(last=False)[0][1])
                return [matcher.deep_copy() for matcher in matchers]

    def _copies(self, key: _Key) -> list[LLMatcher]:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return [matcher.deep_copy() for matcher in self._kept.get(key, ())]

    def _compile(self, shape: Shape, schemas: str) -> list[LLMatcher]:
        tools, schema, pattern = json.loads(schemas)
        answer = as_rule(Pattern(*pattern)) if pattern else schema
        with self._making_tokenizer:
            tokenizer = self._tokenizer(shape.dialect)
        new_rules = functools.partial(Rules, started=time.thread_time())
        matcher, *usual = (
            LLMatcher(tokenizer, _written(rules, shape, tools, answer), log_level=0, limits=LIMITS)
            for rules in (new_rules(), new_rules(usual=True, ordered=True), new_rules(usual=True))
        )
        if matcher.is_error():
            raise ValueError(f"the tools and schema make no usable grammar: {matcher.get_error()[:500]}")
        return [matcher, *(other for other in usual if not other.is_error())]

    def _syntaxes(self, dialect: Dialect) -> list[Syntax]:
        """The template's own syntax, and any other that this vocabulary has an opening token for."""
        by_opener: dict[str, Syntax] = {}
        for syntax in dialect.syntaxes:
            if not by_opener or syntax.opener in self._vocabulary.markers or dialect.answer_header:
                by_opener.setdefault(syntax.opener, syntax)
        return list(by_opener.values())

    def _unsayable(self, dialect: Dialect, forbidden: tuple[Syntax, ...]) -> set[str]:
        """What would start a call."""
        if forbidden and dialect.answer_header:
            return {"to=functions"}
        openers = {syntax.opener for syntax in forbidden if not syntax.is_bare}
        return {
            opener if opener in self._vocabulary.markers else opener[:_REFUSED_MARKER_LENGTH]
            for opener in openers
        }

    def _tokenizer(self, dialect: Dialect) -> LLTokenizer:
        texts = [*dialect.reasoning, dialect.answer_header]
        for syntax in dialect.syntaxes:
            texts += [syntax.open, syntax.call, syntax.parameter, syntax.close, syntax.quote]
        vocabulary = self._vocabulary
        found = vocabulary.marker_pattern.findall(" ".join(texts))
        markers = frozenset(m for m in found if vocabulary.markers[m].token not in vocabulary.end_tokens)
        if markers not in self._tokenizers:
            self._tokenizers[markers] = LLTokenizer(
                TokenizerWrapper(_Tokens(vocabulary, markers)),
                eos_token=sorted(vocabulary.end_tokens) or None,
            )
        return self._tokenizers[markers]


def _written(
    rules: Rules, shape: Shape, tools: Mapping[str, JsonSchema], answer: JsonSchema | str | None
) -> str:
    """`answer` is a schema, or the body of a rule."""

    def report(owner: str) -> None:
        if rules.unenforced and not rules.usual:
            keywords = textwrap.shorten(", ".join(rules.unenforced), 200)
            logger.warning("%s: no grammar can enforce %s, which is checked afterwards", owner, keywords)
        rules.unenforced.clear()

    def calls(syntax: Syntax) -> Iterator[tuple[str, str]]:
        """A tool that no call can fit blocks no other. Its calls are refused afterwards, with the reason."""
        for name, schema in tools.items():
            rule = arguments(rules, syntax, schema) if _is_valid(schema) else None
            if rule is None:
                rules.unenforced["its schema"], rule = None, arguments(rules, syntax, {})
            report(f"tool {name!r}")
            yield name, rule or ""

    by_syntax = {syntax: dict(calls(syntax)) for syntax in shape.syntaxes}
    if isinstance(answer, str):
        return reply_grammar(rules, shape, by_syntax, rules.rule(answer))
    value = Json(rules, answer).value(answer) if answer is not None and _is_valid(answer) else None
    if answer is not None and value is None:
        raise ValueError("the schema cannot be used: no value fits it")
    report("the reply")
    return reply_grammar(rules, shape, by_syntax, value)


def _is_valid(schema: JsonSchema) -> bool:
    try:
        validator_for(schema)
    except ValueError:
        return False
    return True
