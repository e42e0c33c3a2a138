"""A tool that can be run, and how a Python function becomes one."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, overload

import anyio

from apollia_core.errors import ApolliaError
from apollia_core.llm.tools import tool_spec
from apollia_core.types import JsonSchema, ToolSpec

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_TRACE_FRAMES = 3  # The innermost: enough to place the fault, at a few dozen tokens.


class ToolError(ApolliaError):
    """A tool failed. Raise it in a tool to give the model a message with no trace."""


@dataclass(frozen=True, slots=True)
class Tool:
    spec: ToolSpec
    run: Callable[[dict[str, Any]], Awaitable[Any]]
    dangerous: bool = False
    timeout: float | None = None
    output_schema: JsonSchema | None = None


@dataclass(frozen=True, slots=True)
class Output:
    """A result that has a form for the model and a form for programs."""

    content: str
    structured: Any = None


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    dangerous: bool = False,
    timeout: float | None = None,
) -> Callable[[Function], Function]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    dangerous: bool = False,
    timeout: float | None = None,
) -> Any:
    """Set a function's options as a tool. It stays an ordinary function; those with no options need no mark.

    A `dangerous` tool runs only when `react`'s `approve` agrees. `timeout` is in seconds.
    """
    if function is not None and not callable(function):
        raise ValueError("tool takes its options by name, as in @tool(name=...)")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")

    def mark(function: Any) -> Any:
        if inspect.ismethod(function):  # A bound method takes no attributes.
            function = partial(function)
        function.tool_options = {"dangerous": dangerous, "timeout": timeout}
        function.tool_label = {k: v for k, v in (("name", name), ("description", description)) if v}
        return function

    return mark if function is None else mark(function)


def from_function(function: Callable[..., Any], ctx: object) -> Tool:
    from apollia_core.llm.parameters import parameters  # pydantic is slow to import.

    signature = parameters(function)
    is_async = inspect.iscoroutinefunction(function)

    def call(keywords: dict[str, Any]) -> Any:
        try:
            return function(**keywords)
        except (Exception, SystemExit) as error:
            raise _failure(error) from error

    async def run(arguments: dict[str, Any]) -> Any:
        try:
            keywords = signature.bind(arguments)
        except ValueError as error:
            raise ToolError(f"invalid arguments: {error}") from None
        if signature.takes_ctx:
            keywords["ctx"] = ctx
        result = call(keywords) if is_async else await in_thread(partial(call, keywords))
        if not inspect.isawaitable(result):
            return result
        try:
            return await result
        except (Exception, SystemExit) as error:
            raise _failure(error) from error

    return Tool(tool_spec(function), run, **getattr(function, "tool_options", {}))


async def in_thread(work: Callable[[], T]) -> T:
    """Run blocking work, which a timeout or a cancellation leaves behind."""
    # A limiter of its own: slow tools must not queue, nor take the threads that the backends need.
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


def _failure(error: BaseException) -> ToolError:
    if isinstance(error, ToolError):
        return ToolError(str(error))
    tool_frames = error.__traceback__.tb_next if error.__traceback__ else None
    lines = traceback.format_exception(type(error), error, tool_frames, limit=-_TRACE_FRAMES, chain=False)
    return ToolError("".join(lines).rstrip())


def as_text(result: object) -> str:
    """What the model reads: text as it is, anything else as JSON."""
    if isinstance(result, Output):
        result = result.content
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    if isinstance(result, str):
        return encodable(result)
    import pydantic_core

    try:
        return pydantic_core.to_json(result, fallback=_plain).decode()
    except ValueError:  # A cycle, or bytes that are not text.
        return encodable(repr(result))


def encodable(text: str) -> str:
    """`text` with no lone surrogate, such as `os.listdir` gives for a name that is not UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
