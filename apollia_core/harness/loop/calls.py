"""Runs the calls of one turn side by side. Whatever goes wrong with one becomes its result."""

from __future__ import annotations

import json
import time
from functools import partial

import anyio

from apollia_core.errors import ApolliaError, BudgetExceeded
from apollia_core.harness.ctx import Ctx
from apollia_core.harness.events import ToolCalled, ToolProgress, ToolReturned
from apollia_core.harness.loop.advice import Advice
from apollia_core.harness.loop.approval import ApprovalNeeded, Approve, is_approved
from apollia_core.harness.loop.turn import INTERRUPTED, Turn
from apollia_core.harness.toolbox import Selection
from apollia_core.harness.tools.functions import from_function
from apollia_core.harness.tools.offload import RESULT_LIMIT, SMALLEST_LIMIT, read_output
from apollia_core.harness.tools.results import as_text, encodable, with_images_apart
from apollia_core.harness.tools.tool import (
    InvalidArguments,
    Invocation,
    Tool,
    ToolCrashed,
    ToolError,
    ToolTimedOut,
    in_thread,
)
from apollia_core.llm.tools import tool_specs
from apollia_core.types import ToolCall

_LIMIT_FOR_UNKNOWN_CONTEXT = 8000  # bytes


class _NotRun(ToolError):
    """The loop's own refusal, whose message says what to do next."""


class Runner:
    """The tools of one task. `specs` changes only when it must, because the cached prompt depends on it."""

    def __init__(
        self,
        ctx: Ctx,
        selection: Selection,
        outputs: dict[str, str],
        *,
        approve: Approve | None,
        advice: Advice,
        timeout: float | None,
        offload_above: int | None,
        backend: str | None,
    ) -> None:
        if approve is None and (
            names := [name for name, tool in selection.tools.items() if tool.unannotated]
        ):
            raise ValueError(
                f"the MCP tools {names} count as dangerous, since their server does not say that they are "
                "safe. Give react an approve= hook, or tell McpServer which tools need one with dangerous= "
                '(False for none; "dangerous" in mcp.json)'
            )
        self._ctx = ctx
        self._backend = backend
        self.shows_images = True  # until the model has refused one
        self._selection = selection
        self._outputs = outputs
        self._approve = approve
        self._advice = advice
        self._timeout = timeout
        self._offload_above = offload_above
        self._approving = anyio.Lock()
        self._reader: dict[str, Tool] = {}
        self._timed_out: dict[str, Invocation] = {}
        self._failures: set[tuple[str, str]] = set()
        self._offer()

    def offer_reader(self) -> None:
        """Add `read_output`. It waits for a file to read: each tool costs a small model some accuracy."""
        if read_output.__name__ not in self._tools:
            self._reader = {read_output.__name__: from_function(read_output)}
            self._offer()

    def system_prompt(self, system: str) -> str:
        """`system`, followed by the guidance and by what the MCP servers say about their tools."""
        extras = [self._advice.guidance] if self._tools else []
        extras += dict.fromkeys(self._ctx.secrets.redact(tool.instructions) for tool in self._tools.values())
        return "\n\n".join(filter(None, [system, *(extra for extra in extras if extra not in system)]))

    async def run(self, turn: Turn, token_limit: int | None) -> None:
        """Fill in `turn.results`."""
        # At 3 to 4 bytes a token, one turn's results take about a fifth of the limit.
        share = token_limit * 2 // 3 // len(turn.calls) if token_limit else _LIMIT_FOR_UNKNOWN_CONTEXT
        longest = max(int(self._offload_above or share), SMALLEST_LIMIT)
        spent: list[BudgetExceeded] = []

        async def answer(index: int) -> None:
            limit = RESULT_LIMIT.set(longest)
            try:
                await self._answer(turn, index, longest)
            except BudgetExceeded as error:  # The calls that the budget allowed still finish.
                turn.answer(index, str(error))
                spent.append(error)
            except ApprovalNeeded:
                turn.postpone(index)
            finally:
                RESULT_LIMIT.reset(limit)

        if len(turn.to_run) == 1:
            await answer(*turn.to_run)
        else:
            try:
                async with anyio.create_task_group() as tasks:
                    for index in turn.to_run:
                        tasks.start_soon(answer, index)
            except BaseExceptionGroup as group:  # From the caller's own listener or approval hook.
                raise group.exceptions[0] from None
        if spent:
            raise spent[0]
        await self._follow_servers()

    def _offer(self) -> None:
        self._tools = self._selection.tools | self._reader
        self.specs = tool_specs([tool.spec for tool in self._tools.values()])

    async def _follow_servers(self) -> None:
        try:
            if await self._selection.refresh():
                self._offer()
        except (ApolliaError, ValueError) as error:
            self._ctx.logger.warning("The tools stay as they were, since their new list failed: %s", error)

    async def _answer(self, turn: Turn, index: int, longest: int) -> None:
        call, ctx = turn.calls[index], self._ctx
        ctx.events.emit(ToolCalled(turn.step, call))
        started = time.perf_counter()
        try:
            result, images = with_images_apart(await self._call(turn, index))
            content, is_error, advice = as_text(result), False, ""
        except ToolError as error:
            images, is_error, (content, advice) = (), True, self._explain(call, error)
        content = ctx.secrets.redact(content)
        if len(content) > longest or (not content.isascii() and len(content.encode()) > longest):
            try:
                path, excerpt = await in_thread(partial(ctx.offload.save, content))
                self._outputs[path], content = content, excerpt
                self.offer_reader()
            except OSError as error:
                content, is_error = f"the tool ran, but its long result could not be saved: {error}", True
        turn.answer(index, content, is_error=is_error, advice=advice)
        seconds = time.perf_counter() - started
        content = turn.results[index]["content"]
        if images and self.shows_images and ctx.llm.takes_images(self._backend):
            content = turn.show(index, images)
        ctx.events.emit(ToolReturned(turn.step, call, content, is_error, seconds))

    async def _call(self, turn: Turn, index: int) -> object:
        call = turn.calls[index]
        if (tool := self._tools.get(call.name)) is None:
            raise _NotRun(f"unknown tool {call.name!r}; the tools are: {', '.join(self._tools) or 'none'}")
        if tool.dangerous or index in turn.waiting:
            tool.check(call.arguments)  # Nobody is asked about a call that cannot run.
            if self._approve is None:
                raise _NotRun("not run: this tool needs approval, and nobody can give it. Tell the user so.")
            async with self._approving:  # One question at a time.
                if not await is_approved(self._approve, call):
                    raise _NotRun("not run: the user did not approve this call. Say that it was not done.")
            turn.answer(index, INTERRUPTED)  # From here on it must not be resumed.
        earlier = self._timed_out.pop(_identity(call), None) if self._timed_out else None
        invocation = earlier or Invocation(call.arguments, call_id=call.id)
        invocation.on_progress = lambda *news: self._ctx.events.emit(ToolProgress(turn.step, call, *news))
        try:
            return await self._ctx.tools.run(tool, invocation, self._timeout)
        except ToolTimedOut:
            self._timed_out[_identity(call)] = invocation
            raise

    def _explain(self, call: ToolCall, error: ToolError) -> tuple[str, str]:
        """What went wrong, and what to do next."""
        content, advice = str(error), self._advice
        match error:
            case _NotRun():
                words = ""
            case InvalidArguments():
                words = advice.invalid_arguments
            case ToolTimedOut():
                return content, advice.timeout
            case ToolCrashed():
                self._ctx.logger.info("%s failed: %s", call.name, self._ctx.secrets.redact(content))
                words = advice.exception if error.summary else ""
                content = content if advice.traceback else error.summary or content
            case _:
                words = advice.tool_error
        if (failure := (_identity(call), content)) in self._failures:
            words = advice.repeated_failure or words
        self._failures.add(failure)
        return encodable(content), words


def _identity(call: ToolCall) -> str:
    return json.dumps([call.name, call.arguments], sort_keys=True, default=repr)
