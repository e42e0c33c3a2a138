"""`ctx.events`: what an agent reports as it works, for a listener to show or record."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from apollia_core.types import LlmResponse, Message, ToolCall

RetryReason: TypeAlias = Literal["action_parse_error", "tool_error", "llm_error", "other"]


@dataclass(slots=True)
class Token:
    """A piece of the reply's text."""

    text: str


@dataclass(slots=True)
class Thought:
    """A piece of reasoning."""

    text: str
    step: int


@dataclass(slots=True)
class StepStarted:
    """`messages` and `options` are the model's call, and hold only until the listener returns."""

    step: int
    messages: Sequence[Message] = field(default=(), repr=False, compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(slots=True)
class StepFinished:
    """The model has replied; its calls have not run yet."""

    step: int
    response: LlmResponse


@dataclass(slots=True)
class ToolCalled:
    step: int
    call: ToolCall


@dataclass(slots=True)
class ToolProgress:
    """What an MCP server reports during a call."""

    step: int
    call: ToolCall
    done: float
    total: float | None
    message: str | None


@dataclass(slots=True)
class ToolReturned:
    """`content` is what the model will read."""

    step: int
    call: ToolCall
    content: str
    is_error: bool
    seconds: float


@dataclass(slots=True)
class Compacted:
    """`messages` older messages were replaced by `summary`."""

    step: int
    messages: int
    summary: str


@dataclass(slots=True)
class Retry:
    step: int
    reason: RetryReason
    count: int


@dataclass(slots=True)
class ActionParseError:
    """The model wrote a call that could not be read."""

    step: int
    raw: str
    fatal: bool = False


Event: TypeAlias = (
    Token
    | Thought
    | StepStarted
    | StepFinished
    | ToolCalled
    | ToolProgress
    | ToolReturned
    | Compacted
    | Retry
    | ActionParseError
)
Listener: TypeAlias = Callable[[Event], object]


class Events:
    """Hands each event to the listener at once, on the caller's thread. Harmless without a listener."""

    def __init__(self, listener: Listener | None = None) -> None:
        if listener is not None and (not callable(listener) or inspect.iscoroutinefunction(listener)):
            raise ValueError("on_event must be a plain function; to await, let it put events on a queue")
        self._listener = listener

    def emit(self, event: Event) -> None:
        if self._listener is not None:
            self._listener(event)

    def emit_token(self, delta: str) -> None:
        self.emit(Token(delta))

    def emit_thought(self, text: str, *, step: int) -> None:
        self.emit(Thought(text, step))

    def emit_retry(self, *, step: int, reason: RetryReason, count: int) -> None:
        self.emit(Retry(step, reason, count))

    def emit_action_parse_error(self, *, step: int, raw: str, fatal: bool = False) -> None:
        self.emit(ActionParseError(step, raw, fatal))
