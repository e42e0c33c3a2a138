"""`McpServer`: the tools of a Model Context Protocol server, over stdio or streamable HTTP."""

from __future__ import annotations

import threading
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from apollia_core.errors import ApolliaError, BackendNotConfigured
from apollia_core.harness.mcp.settings import ServerSettings
from apollia_core.harness.tools.tool import Output, Tool, ToolError, in_thread
from apollia_core.types import ToolSpec

if TYPE_CHECKING:
    from apollia_core.harness.mcp.connection import Connection


class McpServer(ServerSettings):
    """A server to put in `tools=`: a command with its arguments, or an http(s) URL.

    It starts on first use and stops when the last context or `async with` that uses it closes.
    `only` names the tools to offer. `dangerous` names those that need approval, or is True or False for all;
    by default they are the ones that the server marks as destructive.
    """

    _lock = threading.Lock()  # One for all servers: it is never held across a wait.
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
        listed = {tool.name: tool for tool in await (await self.start()).tools()}
        chosen = self.dangerous if isinstance(self.dangerous, Collection) else ()
        if unknown := {*(self.only or ()), *chosen} - listed.keys():
            raise ValueError(f"MCP server {self.name!r} has no tool {min(unknown)!r}; it has {list(listed)}")
        tools = []
        for name, tool in listed.items():
            if self.only is not None and name not in self.only:
                continue
            if self.dangerous is None:
                hints = tool.annotations
                dangerous = bool(hints and hints.destructive_hint and not hints.read_only_hint)
            else:
                dangerous = self.dangerous is True or name in chosen
            spec = ToolSpec(name, tool.description or "", tool.input_schema)
            tools.append(Tool(spec, partial(self._call, name), dangerous, self.timeout, tool.output_schema))
        return tools

    async def _call(self, name: str, arguments: dict[str, Any]) -> Output:
        try:
            return await (await self.start()).call(name, arguments)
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
                self._connection = connect(self)
            return self._connection


def _import_connection() -> type[Connection]:
    try:
        from apollia_core.harness.mcp.connection import Connection
    except ModuleNotFoundError as error:
        raise BackendNotConfigured("MCP needs an extra: pip install 'apollia_core[mcp]'") from error
    return Connection
