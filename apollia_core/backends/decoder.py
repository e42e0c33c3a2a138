"""Turns a provider's stream of JSON objects into reply events. No I/O happens here."""

from __future__ import annotations

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping

from apollia_core.backends.pricing import Tokens
from apollia_core.backends.wire import Json, wire_name
from apollia_core.errors import BackendError
from apollia_core.schemas.limits import MAX_ARGUMENT_DEPTH, check_nesting
from apollia_core.types import (
    LogprobsDelta,
    MalformedCall,
    ReasoningDelta,
    ReplyEvent,
    Request,
    StopReason,
    TextDelta,
    TokenLogprob,
    ToolCall,
)


def known_reason(reason: str, reasons: Mapping[str, StopReason]) -> StopReason:
    """A reply that ended for any other reason is not known to be whole, so it fails."""
    if reason not in reasons:
        raise BackendError(f"the reply ended with {reason!r}, and cannot be used")
    return reasons[reason]


class Decoder(ABC):
    """One reply. `feed` and `finish` append to `events`, which the caller drains."""

    def __init__(self, request: Request, *, cuts_at_stop: bool = False) -> None:
        """`cuts_at_stop` applies the stop strings here, for an API that takes none."""
        self.request = request
        self._stops = request.stop if cuts_at_stop else ()
        self._held = ""  # the end of the text, which may yet turn out to begin a stop string
        self._stopped = False
        self.events: list[ReplyEvent] = []
        self.stop_reason: StopReason | None = None  # set by the provider's last word; None is a cut reply
        self.tokens: Tokens | None = None
        self.state: Json = {}  # what the provider wants back with this reply in later turns
        self.text: list[str] = []
        self.calls: list[ToolCall] = []
        self.has_logprobs = False
        self.stop_sequence: str | None = None
        self.verbatim = True  # False once a call is dropped: the provider's form no longer matches ours

    spelt = staticmethod(wire_name)  # how a tool's name was sent

    @abstractmethod
    def feed(self, chunk: Json) -> None: ...

    def finish(self) -> None:
        """Give out what was held back."""
        self._stops = ()
        self.add_text(self._held)
        if self._stopped:
            self.stop_reason, self.verbatim = "stop_sequence", False

    def add_text(self, text: str | None) -> None:
        if text and self._stops:
            text = self._before_stop(text)
        if text:
            self.text.append(text)
            self.events.append(TextDelta(text))

    def _before_stop(self, text: str) -> str:
        if self._stopped:
            return ""
        text = self._held + text
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self._held, self._stopped = "", True
            return text[: min(found)]
        safe = max(0, len(text) - max(map(len, self._stops)) + 1)
        self._held = text[safe:]
        return text[:safe]

    def add_reasoning(self, text: str | None) -> None:
        if text:
            self.events.append(ReasoningDelta(text))

    def add_logprobs(self, tokens: list[TokenLogprob]) -> None:
        if tokens and self.request.logprobs is not None:
            self.has_logprobs = True
            self.events.append(LogprobsDelta(tokens))

    def add_call(self, call_id: str | None, name: str, arguments: object, *, cut: bool = False) -> Json:
        """Take arguments as an object or as JSON text, and return them as an object."""
        value = arguments or {}
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                value = None
        if not isinstance(value, dict) or (cut and not arguments):
            reason = "the call was cut off" if cut else "the arguments are not a JSON object"
            self.add_malformed(f"{name}({arguments})", reason)
            return {}
        try:
            check_nesting(value, "the call", MAX_ARGUMENT_DEPTH)
        except ValueError as error:
            self.add_malformed(f"{name}(...)", str(error))
            return {}
        name = next((tool.name for tool in self.request.tools if self.spelt(tool.name) == name), name)
        # Not every provider has a switch for parallel calls.
        if not self._stopped and (self.request.parallel_tool_calls or not self.calls):
            call = ToolCall(call_id or f"call_{secrets.token_hex(8)}", name, value)
            self.calls.append(call)
            self.events.append(call)
        else:
            self.verbatim = False
        return value

    def add_malformed(self, text: str, reason: str) -> None:
        self.verbatim = False
        self.events.append(MalformedCall(text, reason))
