"""A tool that can be run, and the ways in which it can fail."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import anyio

from apollia_core.errors import ApolliaError
from apollia_core.types import JsonSchema, ToolSpec

T = TypeVar("T")
Progress: TypeAlias = Callable[[float, float | None, str | None], object]  # done, total, message


class ToolError(ApolliaError):
    """A tool failed. Raise it in a tool to give the model your own message, with nothing added."""


class InvalidArguments(ToolError):
    """The tool did not start."""


class ToolTimedOut(ToolError):
    """Nobody knows whether the tool had its effect."""


class ToolCrashed(ToolError):
    """The tool raised. The message has its last frames, and `summary` only the exception."""

    def __init__(self, trace: str, summary: str = "") -> None:
        super().__init__(trace)
        self.summary = summary


@dataclass(slots=True)
class Invocation:
    """One call. If it is run again after a timeout, it waits for its first thread and takes that result."""

    arguments: dict[str, Any]
    on_progress: Progress = lambda done, total, message: None
    ctx: object = None  # for a function that asks for it
    call_id: str | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _results: list[Any] = field(default_factory=list)

    def once(self, work: Callable[[], Any]) -> Any:
        with self._lock:
            if not self._results:
                self._results.append(work())
            return self._results[0]

    def forget(self) -> None:
        self._results.clear()


@dataclass(frozen=True, slots=True)
class Tool:
    spec: ToolSpec
    run: Callable[[Invocation], Awaitable[Any]]
    check: Callable[[dict[str, Any]], object] = lambda arguments: None  # raises InvalidArguments
    dangerous: bool = False
    timeout: float | None = None
    output_schema: JsonSchema | None = None
    unannotated: bool = False  # dangerous only because its MCP server says nothing about it
    instructions: str = ""  # its MCP server's, for the system prompt


@dataclass(frozen=True, slots=True)
class Output:
    """A result that has a form for the model, and two parts for programs."""

    text: str
    content: str
    structured: Any = None
    images: tuple[dict[str, Any], ...] = ()  # `text` names each as not shown.


async def in_thread(work: Callable[[], T]) -> T:
    """Run blocking work, which a timeout or a cancellation leaves behind."""
    # A limiter of its own: slow tools must not queue, nor take the threads that the backends need.
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
