"""Turns a request into prompt tokens, in which only the template can write a marker.

A guard character is put inside every marker found in the request's strings. The rendered prompt is
cut at the markers that are still whole, and the guards are removed from the text between them.
"""

from __future__ import annotations

import logging
import re
import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from apollia_core.errors import ContextOverflow, ModelLoadError, UnsupportedContent
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.prompting.chat_format import ChatFormat, recognise
from apollia_core.prompting.profiles import aids_for
from apollia_core.prompting.template import ChatTemplate, ChatTemplateError, weight
from apollia_core.toolcalls.dialects import Dialect, Syntax
from apollia_core.types import Request, ToolSpec

logger = logging.getLogger("apollia_core.prompt")

_GUARD = "\u2bd1"  # Rare, yet printable: `repr` and `tojson` leave it as it is.
_GUARDS = re.compile(f"{_GUARD}({_GUARD}?)")
_CACHED_CHARACTERS = 1 << 23
# Text averages about 4 characters a token, so a prompt past this bound is not worth tokenising.
_MAX_CHARACTERS_PER_TOKEN = 16
_ALWAYS_COUNTED = 200_000
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"
)


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    dialect: Dialect  # has no syntaxes when no call is allowed, so that nothing is read as a call
    reasoning_open: bool = False
    may_reason: bool = False  # whether the reply can open a reasoning block itself
    # With tool_choice="none" the tools stay in the prompt, to keep it cached, and their markup is refused.
    forbidden: tuple[Syntax, ...] = ()


class PromptBuilder:
    """Thread-safe."""

    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        *,
        context_length: int,
        dialect: str | Dialect | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._context_length = context_length
        source = model.metadata("tokenizer.chat_template")
        if not source:
            logger.warning("%s has no chat template; using ChatML", model.path)
        bos, eos = (
            vocabulary.piece(token).decode(errors="replace") if token >= 0 else ""
            for token in (vocabulary.bos, vocabulary.eos)
        )

        aids = aids_for(model)

        def format_of(source: str) -> ChatFormat:
            try:
                template = ChatTemplate(source, bos_token=bos, eos_token=eos)
            except ChatTemplateError as error:
                raise ModelLoadError(f"cannot use {model.path}: {error}") from error
            return replace(recognise(template, dialect, vocabulary.markers), aids=aids)

        self._chat = format_of(source or _CHATML)
        tool_source = model.metadata("tokenizer.chat_template.tool_use")
        self._tool_chat = format_of(tool_source) if tool_source else self._chat
        if self._tool_chat.is_recognised:
            logger.info("%s writes tool calls as %s", model.path, self._tool_chat.dialect.name)
        else:
            logger.info("%s has no known way to call tools; using a tool prompt", model.path)
        self._marker_beginnings = {
            text[:size]
            for text in vocabulary.markers
            if not text[0].isalnum()
            for size in range(1, len(text))
        }
        firsts = "".join({re.escape(text[0]) for text in self._marker_beginnings})
        self._marker_first = re.compile(f"[{firsts}]" if firsts else "(?!)")
        starts = "".join({re.escape(text[0]) for text in vocabulary.markers})
        self._may_need_guard = re.compile(f"[{starts}{_GUARD}]")
        self._longest_marker = max(map(len, vocabulary.markers), default=0)
        self._lock = threading.Lock()
        self._cache: OrderedDict[str, array[int]] = OrderedDict()
        self._cached_characters = 0

    def build(self, request: Request) -> Prompt:
        if any(not isinstance(message["content"], str) for message in request.messages):
            raise UnsupportedContent("the local backend reads text only: send images to another backend")
        tools = [[tool.name, tool.description, tool.input_schema] for tool in request.tools]
        messages = [{k: v for k, v in m.items() if k != "provider_state"} for m in request.messages]
        characters = weight([messages, tools], 1 << 40)
        if characters > _ALWAYS_COUNTED + _MAX_CHARACTERS_PER_TOKEN * self._context_length:
            raise self._overflow(characters // 4, "about ")

        chat = self._tool_chat if tools else self._chat
        messages, tools = self._guarded([messages, tools])
        text = chat.render(messages, [ToolSpec(*tool) for tool in tools], request.thinking)
        if chat.aids.answer_lead and text.endswith(chat.aids.answer_lead):
            # Its two line breaks are two tokens once a word follows them.
            tokens = self._tokenize(text[:-1]) + self._vocabulary.tokenize_continuation(text[-1])
        else:
            tokens = self._tokenize(text)
        if len(tokens) >= self._context_length:
            raise self._overflow(len(tokens))
        if not tokens:
            raise ValueError("the model's chat template gives an empty prompt for these messages")

        opener, closer = chat.dialect.reasoning
        ending = text.rstrip()
        knows_reasoning = opener in chat.template.source or closer in chat.template.source
        may_call = bool(tools) and request.tool_choice != "none"
        return Prompt(
            tokens,
            chat.dialect if may_call else replace(chat.dialect, syntaxes=()),
            reasoning_open=ending.endswith(opener),
            may_reason=bool(chat.dialect.answer_header) or (knows_reasoning and not ending.endswith(closer)),
            forbidden=chat.dialect.syntaxes if tools and not may_call else (),
        )

    def _overflow(self, count: int, qualifier: str = "") -> ContextOverflow:
        return ContextOverflow(
            f"the prompt has {qualifier}{count} tokens, and the context holds {self._context_length} "
            "with the reply: shorten it or raise context_length",
            count,
            self._context_length,
        )

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item) for item in value]
        if not isinstance(value, str) or not self._may_need_guard.search(value):
            return value
        text = value.replace(_GUARD, 2 * _GUARD)
        text = self._vocabulary.marker_starts.sub(rf"\g<0>{_GUARD}", text)
        # Half a marker at the end could be completed by whatever the template puts next.
        end = len(text.rstrip())
        for first in reversed(
            list(self._marker_first.finditer(text, max(0, end - self._longest_marker), end))
        ):
            if text[first.start() : end] in self._marker_beginnings:
                text = text[: first.end()] + _GUARD + text[first.end() :]
                end += 1
        return text

    def _tokenize(self, text: str) -> list[int]:
        vocabulary = self._vocabulary
        parts = vocabulary.marker_pattern.split(text)
        markers = [vocabulary.markers[part] for part in parts[1::2]]
        tokens: list[int] = []
        for before, segment, after in zip([None, *markers], parts[::2], [*markers, None], strict=True):
            if before and before.strips_right:
                segment = segment.lstrip()
            if after and after.strips_left:
                segment = segment.rstrip()
            if segment:
                tokens += self._segment(segment)
            if after:
                tokens.append(after.token)
        if vocabulary.adds_bos and tokens[:1] != [vocabulary.bos]:
            tokens.insert(0, vocabulary.bos)
        return tokens

    def _segment(self, text: str) -> array[int]:
        """The tokens between two markers. Each step of a loop repeats all but the last few."""
        with self._lock:
            if (tokens := self._cache.get(text)) is not None:
                self._cache.move_to_end(text)
                return tokens
        tokens = array("i", self._vocabulary.tokenize(_GUARDS.sub(r"\1", text)))
        with self._lock:
            self._cached_characters += 0 if text in self._cache else len(text)
            self._cache[text] = tokens
            while self._cached_characters > _CACHED_CHARACTERS:
                self._cached_characters -= len(self._cache.popitem(last=False)[0])
        return tokens
