"""`ctx.tools`: functions and MCP servers under one set of names."""

from __future__ import annotations

import math
import re
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from copy import copy
from dataclasses import replace
from typing import Any, TypeAlias

import anyio

from apollia_core.errors import ApolliaError
from apollia_core.harness.mcp.server import McpServer
from apollia_core.harness.secrets import Secrets
from apollia_core.harness.tools.functions import from_function
from apollia_core.harness.tools.results import encodable
from apollia_core.harness.tools.tool import Invocation, Output, Tool, ToolError, ToolTimedOut
from apollia_core.llm.budget import BudgetMeter
from apollia_core.llm.tools import ToolLike, tool_spec
from apollia_core.tracing import traced

ToolSource: TypeAlias = ToolLike | McpServer

DEFAULT_TIMEOUT = 120.0
_LONGEST_NAME = 64  # OpenAI's limit.


class Selection:
    """Some functions and servers, and their tools by the names that a model sees."""

    def __init__(self, functions: dict[str, Tool], servers: list[McpServer]) -> None:
        self.tools = self._functions = functions
        self.servers = servers
        self.by_full_name: dict[str, Tool] = {}  # mcp:<server>/<name>
        self._revisions: list[int] = []

    async def refresh(self) -> bool:
        """List the servers' tools, unless that was done and none has announced a change since."""
        if (revisions := [server.revision for server in self.servers]) == self._revisions:
            return False
        served = [(server.name, tool) for server in self.servers for tool in await server.tools()]
        uses = Counter([*self._functions, *(_portable(tool.spec.name) for _, tool in served)])
        tools, by_full_name = dict(self._functions), {}
        for server_name, tool in served:
            name = _portable(tool.spec.name)
            if uses[name] > 1:
                name = _portable(f"{server_name}__{tool.spec.name}")
            stem, copies = name[: _LONGEST_NAME - 4], 1
            while name in tools:
                copies += 1
                name = f"{stem}_{copies}"
            tools[name] = replace(tool, spec=replace(tool.spec, name=name))
            by_full_name[f"mcp:{server_name}/{tool.spec.name}"] = tools[name]
        self.tools, self.by_full_name, self._revisions = tools, by_full_name, revisions
        return True


class Toolbox:
    """The tools of a context. Those of a server are known once the context is entered or first used."""

    def __init__(self, sources: Iterable[ToolSource], budget: BudgetMeter, secrets: Secrets) -> None:
        self._closed = threading.Event()
        self._ctx: object = None  # Only handed to the tools that ask for it.
        self._budget = budget
        self._secrets = secrets
        self._lent: dict[str, Tool] = {}  # by full name: the tools of servers that only `react` was given
        self._held: set[McpServer] = set()
        self._own = Selection({}, [])  # What a descriptor among `sources` is looked up in.
        self._own = self._sort(sources)

    def of(self, ctx: object) -> Toolbox:
        """The same tools, for `ctx`. A context that held this would be freed only by the cycle collector."""
        view = copy(self)
        view._ctx = ctx
        return view

    def list_tools(self) -> list[str]:
        return list(self._own.tools)

    def tool_call_count(self) -> int:
        return self._budget.tool_calls

    async def describe(self, name: str) -> dict[str, Any] | None:
        """A descriptor that `react` and `ctx.llm` accept, or None if there is no such tool."""
        await self.select()
        if (tool := self._find(name)) is None:
            return None
        return {
            "name": tool.spec.name,
            "version": None,
            "description": tool.spec.description,
            "input_schema": tool.spec.input_schema,
            "output_schema": tool.output_schema,
            "tags": ["dangerous"] if tool.dangerous else [],
        }

    async def call(self, tool_name: str, input: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run a tool. A result that is not a dict comes under `content`; a failure raises `ToolError`."""
        await self.select()
        if (tool := self._find(tool_name)) is None:
            raise ToolError(f"tool not found: {tool_name!r}")
        try:
            result = await self.run(tool, Invocation(dict(input or {})), DEFAULT_TIMEOUT)
        except ToolError as error:
            raise ToolError(f"tool execution failed: {error}") from None
        if isinstance(result, Output):
            structured = {} if result.structured is None else {"structured": result.structured}
            return {"content": result.content, **structured}
        return result if isinstance(result, dict) else {"content": result}

    async def run(self, tool: Tool, invocation: Invocation, timeout: float | None) -> Any:
        """Run a tool within its time and the budget. Raises `ToolError` or `BudgetExceeded`."""
        self._budget.begin_tool_call()
        invocation.ctx = self._ctx
        seconds = tool.timeout or timeout or math.inf
        if (remaining := self._budget.wall_clock_remaining) is not None:
            seconds = min(seconds, remaining)
        with traced("execute_tool", tool.spec.name, self._secrets.redact) as span:
            if span:
                span.set(
                    {"tool.name": tool.spec.name, "tool.type": "function", "tool.call.id": invocation.call_id}
                )
                span.set_content("tool.call.arguments", lambda: invocation.arguments)
            try:
                with anyio.move_on_after(seconds):
                    return await tool.run(invocation)
            except ToolError as error:
                error.args = (encodable(self._secrets.redact(str(error))),)
                raise error from None
            self._budget.check()
            raise ToolTimedOut(f"timed out after {seconds:g} s")

    async def select(self, sources: Iterable[ToolSource] | None = None) -> Selection:
        """The tools of `sources`, or else the context's."""
        if self._closed.is_set():
            raise ApolliaError("the context is closed")
        await self._open(self._own)
        if sources is None:
            return copy(self._own)  # A task must not miss a change because another saw it first.
        await self._open(selection := self._sort(sources))
        self._lent |= selection.by_full_name
        return selection

    async def aclose(self) -> None:
        self._closed.set()
        async with AsyncExitStack() as stack:
            while self._held:
                stack.push_async_callback(self._held.pop().release)

    def abandon(self) -> None:
        """`aclose` for a finaliser, which can wait for nothing."""
        if self._held:
            threading.Thread(target=anyio.run, args=(self.aclose,), name="apollia-close").start()

    def _find(self, name: str) -> Tool | None:
        return self._own.tools.get(name) or self._own.by_full_name.get(name) or self._lent.get(name)

    def _sort(self, sources: Iterable[ToolSource]) -> Selection:
        if isinstance(sources, str | Mapping) or not isinstance(sources, Iterable):
            raise ValueError(f"tools must be a list, not {type(sources).__name__}")
        tools: dict[str, Tool] = {}
        servers = []
        for source in sources:
            if isinstance(source, McpServer):
                servers.append(source)
                continue
            tool = from_function(source) if callable(source) else self._from_descriptor(source)
            if tools.setdefault(tool.spec.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.spec.name!r}")
        return Selection(tools, list(dict.fromkeys(servers)))

    def _from_descriptor(self, descriptor: ToolLike) -> Tool:
        spec = tool_spec(descriptor)
        if tool := self._find(spec.name):
            tagged = isinstance(descriptor, Mapping) and "dangerous" in (descriptor.get("tags") or ())
            return replace(tool, spec=spec, dangerous=tool.dangerous or tagged)

        async def missing(invocation: Invocation) -> Any:
            raise ToolError(f"tool not found: {spec.name!r} is described, but the context has no such tool")

        return Tool(spec, missing)

    async def _open(self, selection: Selection) -> None:
        for server in selection.servers:  # All start now, so they start side by side.
            if server not in self._held and not self._closed.is_set():
                server.hold()
                self._held.add(server)
                await server.start()
        await selection.refresh()


def _portable(name: str) -> str:
    """`name` in the characters that every provider accepts."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_LONGEST_NAME]
