"""Holds generation to a request's tools and schema, with llguidance."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import re
import threading
from collections.abc import Callable, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from apollia_core.errors import BackendError
from apollia_core.grammar.enforceable import closed, relaxed
from apollia_core.grammar.rules import answer_grammar, arguments_grammar, reply_grammar
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.builder import Prompt
from apollia_core.toolcalls.dialects import Dialect, Syntax
from apollia_core.types import JsonSchema, Request

REFUSED_MARKER_LENGTH = 6  # A marker that takes several tokens is stopped early.

logger = logging.getLogger("apollia_core.grammar")
_MISSHAPEN = (TypeError, AttributeError, ValueError)  # from reading a schema that is not one
_WORD = re.compile(rb" ?(?:[A-Za-z]+|[^A-Za-z0-9\s]+)")  # as tokenisers cut text before they merge bytes
_LIMITS = LLParserLimits(max_items_in_row=20_000, initial_lexer_fuel=10_000_000, verbose_errors=False)


class Constraint:
    """One reply's place in its grammar. It belongs to one thread."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._end_tokens = vocabulary.end_tokens
        self._pieces = vocabulary.pieces
        self._markers = vocabulary.markers

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        if token in self._end_tokens:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def allowed_prefix(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` can follow in a row. An end token stops the count."""
        count = next((at for at, token in enumerate(tokens) if token in self._end_tokens), len(tokens))
        return self._matcher.validate_tokens(list(tokens[:count]))

    def mask(self) -> bytes:
        """One bit per token, lowest first."""
        mask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        return mask

    def forced(self) -> list[int]:
        """The tokens that must come next. They are not consumed."""
        tokens = self._matcher.compute_ff_tokens()
        if tokens:
            # llguidance holds back a last token that could grow. The rest of its word may then be cut
            # differently too: forcing the `"` of `"}}` would rule out `"}` `},`, and with it a second call.
            held = self._matcher.compute_ff_bytes()[sum(len(self._pieces[token]) for token in tokens) :]
            if held.decode(errors="replace") in self._markers:  # Nothing merges with a marker.
                return tokens
            while held and tokens and _WORD.fullmatch(held := self._pieces[tokens[-1]] + held):
                tokens.pop()
        return tokens

    def advance(self, token: int) -> None:
        if token in self._end_tokens and self._matcher.is_accepting():
            return
        if not self._matcher.consume_token(token):
            self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise BackendError(f"the grammar failed: {self._matcher.get_error()[:500]}")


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

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Requests that arrive together with the same tools wait for one compilation.
        self._lock = threading.Lock()
        self._tokenizers: dict[frozenset[str], LLTokenizer] = {}
        self._matcher = functools.lru_cache(maxsize=64)(self._compile)

    def constraint(self, request: Request, prompt: Prompt) -> Constraint | None:
        """None if the reply is free. Raises ValueError for a schema that cannot be used."""
        tools = {
            tool.name: tool.input_schema
            for tool in request.tools
            if request.tool_choice in ("auto", "required", tool.name)
        }
        call_required = request.tool_choice not in ("auto", "none")
        if call_required and not tools:
            raise ValueError(f"tool_choice={request.tool_choice!r} matches none of the tools")
        if not request.tools and request.schema is None:
            return None
        try:
            with self._lock:
                matcher = self._matcher(
                    prompt.dialect,
                    prompt.forbidden,
                    json.dumps([tools, request.schema]),
                    call_required,
                    request.parallel_tool_calls and request.tool_choice in ("auto", "required"),
                    prompt.reasoning_open,
                    prompt.may_reason,
                ).deep_copy()
        except RecursionError:
            raise ValueError("a schema is nested too deeply") from None
        return Constraint(matcher, self._vocabulary)

    def _compile(
        self,
        dialect: Dialect,
        forbidden: tuple[Syntax, ...],
        schemas: str,
        call_required: bool,
        parallel: bool,
        reasoning_open: bool,
        may_reason: bool,
    ) -> LLMatcher:
        tools, answer = json.loads(schemas)
        tokenizer = self._tokenizer(dialect)
        syntaxes = self._syntaxes(dialect)
        if call_required and not dialect.answer_header:
            syntaxes = syntaxes[:1]
        tools = {name: {"type": "object"} | schema for name, schema in tools.items()}

        def compiled() -> LLMatcher:
            grammar = reply_grammar(
                dialect,
                syntaxes,
                {name: closed(schema) for name, schema in tools.items()},
                answer=None if answer is None else closed(answer),
                unsayable=self._unsayable(dialect, forbidden),
                call_required=call_required,
                parallel=parallel,
                reasoning_open=reasoning_open,
                may_reason=may_reason,
            )
            return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)

        with contextlib.suppress(*_MISSHAPEN):
            if not (matcher := compiled()).is_error():
                return matcher
        for name, schema in tools.items():
            tools[name] = _fitted(f"tool {name!r}", schema, syntaxes[0]) or {"type": "object"}
        if answer is not None:
            written, answer = answer, _fitted("the reply", answer, None)
            if answer is None:
                raise ValueError(f"the schema cannot be used: {_problem(answer_grammar, written)}")
        if (matcher := compiled()).is_error():
            raise ValueError(f"the tools and schema make no usable grammar: {matcher.get_error()[:500]}")
        return matcher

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
            opener if opener in self._vocabulary.markers else opener[:REFUSED_MARKER_LENGTH]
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


def _problem(grammar_of: Callable[[JsonSchema], str], schema: JsonSchema) -> str:
    """Why `schema` does not compile, or nothing."""
    try:
        grammar = grammar_of(closed(schema))
    except _MISSHAPEN as error:
        return f"a keyword has a value of the wrong kind ({error})"
    return LLMatcher.validate_grammar(grammar, limits=_LIMITS)[:500]


def _fitted(owner: str, schema: JsonSchema, syntax: Syntax | None) -> JsonSchema | None:
    """As much of `schema` as a grammar can hold."""
    grammar_of = functools.partial(arguments_grammar, syntax) if syntax else answer_grammar
    if not _problem(grammar_of, schema):
        return schema
    fitted, dropped = relaxed(schema, lambda candidate: not _problem(grammar_of, candidate))
    if fitted is not None or syntax:
        unenforced = "its schema" if fitted is None else ", ".join(dropped)
        logger.warning("%s: no grammar can enforce %s, which is checked afterwards", owner, unenforced)
    return fitted
