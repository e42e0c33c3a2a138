"""`@tool`, and how a Python function becomes a `Tool`."""

from __future__ import annotations

import asyncio
import inspect
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar, overload

import anyio

from apollia_core.harness.tools.tool import (
    InvalidArguments,
    Invocation,
    Tool,
    ToolCrashed,
    ToolError,
    in_thread,
)
from apollia_core.llm.tools import tool_spec
from apollia_core.llm.wrappers import marks

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_ITEMS = 1_000_000  # of an iterator, which may have no end
_TRACE_FRAMES = 3  # The innermost: enough to place the fault.
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    dangerous: bool | None = None,
    timeout: float | None = None,
) -> Callable[[Function], Function]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    dangerous: bool | None = None,
    timeout: float | None = None,
) -> Any:
    """Set a function's options as a tool. It stays an ordinary function; those with no options need no mark.

    A `dangerous` tool runs only when `react`'s `approve` agrees. `timeout` is in seconds. An option that is
    not given stays as it was.
    """
    if function is not None and not callable(function):
        raise ValueError("tool takes its options by name, as in @tool(name=...)")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
    if not isinstance(dangerous, bool | None):
        raise ValueError(f"dangerous must be True or False, got {dangerous!r}")

    def mark(function: Any) -> Any:
        options, label = marks(function, "tool_options"), marks(function, "tool_label")
        # A bound method takes no attributes, and a dangerous function must stay so for its other users.
        if inspect.ismethod(function) or (dangerous is False and options.get("dangerous")):
            function = partial(function)
        function.tool_options = options | _given(dangerous=dangerous, timeout=timeout)
        function.tool_label = label | _given(name=name or None, description=description or None)
        return function

    return mark if function is None else mark(function)


def _given(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def from_function(function: Callable[..., Any]) -> Tool:
    from apollia_core.llm.parameters import parameters  # pydantic is slow to import.

    signature = parameters(function)
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)

    def bind(arguments: dict[str, Any], ctx: object = None) -> dict[str, Any]:
        try:
            return signature.bind(arguments) | ({"ctx": ctx} if signature.takes_ctx else {})
        except ValueError as error:
            raise InvalidArguments(f"invalid arguments: {error}") from None
        except _FAILURES as error:  # In a validator of the tool's own.
            raise _failure(error) from error

    def call(keywords: dict[str, Any]) -> Any:
        try:
            return _drained(function(**keywords))  # Here, since a cursor belongs to its thread.
        except _FAILURES as error:
            raise _failure(error) from error

    async def run(invocation: Invocation) -> Any:
        start = partial(call, bind(invocation.arguments, invocation.ctx))
        result = start() if is_async else await in_thread(partial(invocation.once, start))
        try:
            if inspect.isawaitable(result):
                invocation.forget()  # A timeout does stop this part, and it cannot be awaited twice.
                result = _drained(await result)
            return await _collected(result) if isinstance(result, AsyncIterator) else result
        except _FAILURES as error:
            if isinstance(error, anyio.get_cancelled_exc_class()) and _being_cancelled():
                raise
            raise _failure(error) from error

    spec = replace(tool_spec(function), **marks(function, "tool_label"))
    return Tool(spec, run, bind, **marks(function, "tool_options"))


def _being_cancelled() -> bool:
    """Tells our own cancellation from that of a future which the tool awaited."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


def _drained(result: object) -> object:
    return _bounded(list(islice(result, MOST_ITEMS + 1))) if isinstance(result, Iterator) else result


async def _collected(result: AsyncIterator[object]) -> list[object]:
    items: list[object] = []
    async for item in result:
        _bounded(items).append(item)
    return _bounded(items)


def _bounded(items: list[object]) -> list[object]:
    if len(items) > MOST_ITEMS:
        raise ToolError(f"the tool ran, but its result has more than {MOST_ITEMS:,} items. Ask for less.")
    return items


def _failure(error: BaseException) -> ToolError:
    if isinstance(error, ToolError):
        return ToolError(str(error))
    tool_frames = error.__traceback__.tb_next if error.__traceback__ else None
    report = traceback.TracebackException(type(error), error, tool_frames, limit=-_TRACE_FRAMES)
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [error]
    summary = "".join(line for cause in causes for line in traceback.format_exception_only(cause))
    return ToolCrashed("".join(report.format(chain=False)).rstrip(), summary.rstrip())
