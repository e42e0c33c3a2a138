"""Reads what a model writes as reasoning, calls and an answer, which alone the stop strings apply to."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator

from apollia_core.prompting.builder import Prompt
from apollia_core.streaming import TokenStream
from apollia_core.toolcalls import Event, ToolCallParser
from apollia_core.types import (
    CallDelta,
    MalformedCall,
    ReasoningDelta,
    ReplyEvent,
    Request,
    TextDelta,
    ToolCall,
)


class Reader:
    """Turns the parser's events into the ones that every backend yields. The calls are not validated yet."""

    def __init__(self, request: Request, prompt: Prompt) -> None:
        self.is_stopped = False
        self._parser = None
        if request.raw_prompt is None:
            self._parser = ToolCallParser(prompt.dialect, request.tools, reasoning_open=prompt.reasoning_open)
        self._answer = TokenStream(request.stop) if request.stop or not self._parser else None
        self._follows_markup = False
        self._streams_arguments = request.stream_arguments
        self._call_id = self._call_name = ""

    @property
    def stopped_by(self) -> str | None:
        return self._answer.stopped_by if self._answer else None

    def feed(self, text: str | bytes) -> list[ReplyEvent]:
        if self._parser:
            return list(self._translate(self._parser.feed(text)))
        return [TextDelta(text)] if (text := self._before_stop(text)) else []

    def close(self) -> list[ReplyEvent]:
        events = list(self._translate(self._parser.close())) if self._parser else []
        if self._answer:  # What looked like the start of a stop string is text after all.
            self._answer.close()
            events += [TextDelta(text)] if (text := self._answer.read_nowait()) else []
        return events

    def _translate(self, events: Iterable[Event]) -> Iterator[ReplyEvent]:
        for event in events:
            if self.is_stopped:
                return
            if event.kind == "text":
                # The line breaks after a block belong to its markup.
                text = event.text.lstrip("\n") if self._follows_markup else event.text
                self._follows_markup &= not text
                if text := self._before_stop(text) if self._answer else text:
                    yield TextDelta(text)
                continue
            self._follows_markup = True
            if event.kind == "reasoning":
                yield ReasoningDelta(event.text)
            elif event.kind == "malformed":
                yield MalformedCall(event.text, event.reason)
            elif event.kind == "call_start":
                self._call_id, self._call_name = f"call_{secrets.token_hex(8)}", event.name
            elif event.kind == "call":
                yield ToolCall(self._call_id, event.name, event.arguments)
            elif self._streams_arguments:
                yield CallDelta(self._call_id, self._call_name, event.text)

    def _before_stop(self, text: str | bytes) -> str:
        assert self._answer
        self.is_stopped = not self._answer.write_nowait(text.encode() if isinstance(text, str) else text)
        return self._answer.read_nowait()
