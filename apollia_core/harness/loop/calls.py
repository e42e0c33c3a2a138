"""Runs the calls of one turn side by side. Whatever goes wrong with one becomes its result."""

from __future__ import annotations

import inspect
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import anyio

from apollia_core.errors import BudgetExceeded
from apollia_core.harness.ctx import Ctx
from apollia_core.harness.events import ToolCalled, ToolReturned
from apollia_core.harness.tools.offload import SMALLEST_LIMIT, read_output
from apollia_core.harness.tools.tool import Tool, ToolError, as_text, from_function, in_thread
from apollia_core.llm.tools import tool_specs
from apollia_core.types import LlmResponse, Message, ToolCall

Approve: TypeAlias = Callable[[ToolCall], bool | Awaitable[bool]]

_LONGEST_RESULT = 8000  # bytes
_QUOTED_MARKUP = 300


class Turn:
    """A reply and one result for each of its calls, which stays true even if the turn is interrupted."""

    def __init__(self, step: int, response: LlmResponse) -> None:
        self.step = step
        self.reply = response.message
        self.calls = response.tool_calls
        self.results = [_failed(call, "interrupted before it returned") for call in self.calls]
        for malformed in response.malformed_calls:
            # Providers refuse a result that has no call, so the broken markup gets one.
            call = ToolCall(f"call_{secrets.token_hex(6)}", "malformed_call", {})
            function = {"name": call.name, "arguments": call.arguments}
            self.reply.setdefault("tool_calls", []).append(
                {"id": call.id, "type": "function", "function": function}
            )
            markup = as_text(malformed.text[:_QUOTED_MARKUP])
            self.results.append(_failed(call, f"this call was not run ({malformed.reason}): {markup}"))

    @property
    def outcome(self) -> object:
        """Equal for two turns that made the same calls and got the same results."""
        return [(c.name, c.arguments) for c in self.calls], [result["content"] for result in self.results]


class Runner:
    """The tools of one task. `specs` changes at most once, because the cached prompt depends on it."""

    def __init__(
        self,
        ctx: Ctx,
        tools: dict[str, Tool],
        *,
        approve: Approve | None,
        timeout: float | None,
        offload_above: int | None,
    ) -> None:
        self._ctx = ctx
        self._tools = tools
        self._approve = approve
        self._timeout = timeout
        self._offload_above = offload_above
        self._approving = anyio.Lock()
        self.specs = tool_specs([tool.spec for tool in tools.values()])

    def offer_reader(self) -> None:
        """Add `read_output`. It waits for a file to read: each tool costs a small model some accuracy."""
        if read_output.__name__ not in self._tools:
            self._tools[read_output.__name__] = from_function(read_output, self._ctx)
            self.specs = tool_specs([tool.spec for tool in self._tools.values()])

    async def run(self, turn: Turn, token_limit: int | None) -> None:
        """Fill in `turn.results`."""
        if not turn.calls:
            return
        # At 3 to 4 bytes a token, one turn's results take about a fifth of the limit.
        share = token_limit * 2 // 3 // len(turn.calls) if token_limit else _LONGEST_RESULT
        longest = max(self._offload_above or min(share, _LONGEST_RESULT), SMALLEST_LIMIT)
        if len(turn.calls) == 1:
            await self._answer(turn, 0, longest)
            return
        spent: list[BudgetExceeded] = []

        async def answer(index: int) -> None:
            try:
                await self._answer(turn, index, longest)
            except BudgetExceeded as error:  # The calls that the budget allowed still finish.
                spent.append(error)

        try:
            async with anyio.create_task_group() as tasks:
                for index in range(len(turn.calls)):
                    tasks.start_soon(answer, index)
        except BaseExceptionGroup as group:  # From the caller's own listener or approval hook.
            raise group.exceptions[0] from None
        if spent:
            raise spent[0]

    async def _answer(self, turn: Turn, index: int, longest: int) -> None:
        call = turn.calls[index]
        self._ctx.events.emit(ToolCalled(turn.step, call))
        started = time.perf_counter()
        try:
            result = _result(call, as_text(await self._call(call)), is_error=False)
        except ToolError as error:
            result = _failed(call, str(error))
        except BudgetExceeded as error:
            turn.results[index] = _failed(call, str(error))
            raise
        content = result["content"]
        if len(content) > longest or (not content.isascii() and len(content.encode()) > longest):
            try:
                result["content"] = await in_thread(partial(self._ctx.offload.save, content))
                self.offer_reader()
            except OSError as error:
                result = _failed(call, f"the tool ran, but its long result could not be saved: {error}")
        turn.results[index] = result
        seconds = time.perf_counter() - started
        self._ctx.events.emit(ToolReturned(turn.step, call, result["content"], result["is_error"], seconds))

    async def _call(self, call: ToolCall) -> object:
        if (tool := self._tools.get(call.name)) is None:
            raise ToolError(f"unknown tool {call.name!r}; the tools are: {', '.join(self._tools) or 'none'}")
        if tool.dangerous:
            if self._approve is None:
                raise ToolError("not run: this tool needs approval, and react was given no approve= hook")
            async with self._approving:  # One question at a time.
                verdict = self._approve(call)
                if not (await verdict if inspect.isawaitable(verdict) else verdict):
                    raise ToolError("not run: the user did not approve this call")
        return await self._ctx.tools.run(tool, call.arguments, self._timeout)


def _failed(call: ToolCall, reason: str) -> Message:
    return _result(call, reason, is_error=True)


def _result(call: ToolCall, content: str, *, is_error: bool) -> Message:
    return {
        "role": "tool",
        "tool_call_id": call.id,
        "name": call.name,
        "content": content,
        "is_error": is_error,
    }
