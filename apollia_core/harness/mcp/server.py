"""`McpServer`: the tools of a Model Context Protocol server, over stdio or streamable HTTP."""

from __future__ import annotations

import threading
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from apollia_core.errors import ApolliaError, BackendNotConfigured
from apollia_core.harness.mcp.settings import ServerSettings
from apollia_core.harness.tools.tool import InvalidArguments, Invocation, Output, Tool, ToolError, in_thread
from apollia_core.schemas.validation import check_call, validator_for
from apollia_core.types import ToolCall, ToolSpec

if TYPE_CHECKING:
    from apollia_core.harness.mcp.connection import Connection


class McpServer(ServerSettings):
    """A server to put in `tools=`: a command with its arguments, or an http(s) URL.

    It starts on first use and stops when the last context or `async with` that uses it closes.
    `only` names the tools to offer, and `exclude` those to hide. `dangerous` names those that need approval,
    or is True or False for all. By default all do, except those in `trusted` and those that the server marks
    as read-only or not destructive.
    """

    _lock = threading.Lock()  # One for all servers: it is never held across a wait.
    revision = 0  # counts the changes to its tools that the server has announced
    _holders = 0
    _connection: Connection | None = None

    async def __aenter__(self) -> Self:
        self.hold()
        try:
            await self.tools()
        except BaseException:
            await self.release()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.release()

    def hold(self) -> None:
        """Keep the server, once started, until a matching `release`."""
        with self._lock:
            self._holders += 1

    async def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
            connection, self._connection = self._connection, None
        if connection:
            await connection.aclose()

    async def tools(self) -> list[Tool]:
        """The tools on offer, under the server's own names."""
        offered, instructions = await (await self.start()).tools()
        listed = {tool.name: tool for tool in offered}
        chosen = self.dangerous if isinstance(self.dangerous, Collection) else ()
        if unknown := {*(self.only or ()), *chosen} - listed.keys():
            raise ValueError(f"MCP server {self.name!r} has no tool {min(unknown)!r}; it has {list(listed)}")
        tools = []
        for name, tool in listed.items():
            if name in self.exclude or (self.only is not None and name not in self.only):
                continue
            read_only = tool.annotations and tool.annotations.read_only_hint
            destructive = tool.annotations.destructive_hint if tool.annotations else None
            by_hints = self.dangerous is None and name not in self.trusted
            # The specification's defaults: not read-only, and destructive.
            unsafe = by_hints and not read_only and destructive is not False
            spec = ToolSpec(name, tool.description or "", tool.input_schema)
            tools.append(
                Tool(
                    spec,
                    partial(self._call, name),
                    partial(_check, spec),
                    dangerous=unsafe or self.dangerous is True or name in chosen,
                    timeout=self.timeout,
                    output_schema=tool.output_schema,
                    unannotated=unsafe and destructive is None,
                    instructions=instructions,
                )
            )
        return tools

    async def _call(self, name: str, invocation: Invocation) -> Output:
        try:
            return await (await self.start()).call(name, invocation)
        except ApolliaError as error:
            raise ToolError(str(error)) from None

    async def start(self) -> Connection:
        """The connection, made anew if the last one was lost. The call that lost it is never sent again."""
        if (old := self._connection) is not None:
            if not old.lost:
                return old
            await old.aclose()
        connect = await in_thread(_import_connection)  # The SDK is slow to import.
        with self._lock:
            if not self._holders:
                raise ApolliaError(f"MCP server {self.name!r} is not open")
            if self._connection is None or self._connection is old:
                self._connection = connect(self, self._note_change)
            return self._connection

    def _note_change(self) -> None:
        self.revision += 1


def _check(spec: ToolSpec, arguments: dict[str, Any]) -> None:
    try:
        validator_for(spec.input_schema)
    except ValueError:
        return  # Only the server can judge a schema that we cannot read.
    if problem := check_call(ToolCall("", spec.name, arguments), [spec]):
        raise InvalidArguments(f"invalid arguments: {problem}")


def _import_connection() -> type[Connection]:
    try:
        from apollia_core.harness.mcp.connection import Connection
    except ModuleNotFoundError as error:
        raise BackendNotConfigured("MCP needs an extra: pip install 'apollia_core[mcp]'") from error
    return Connection
