"""`McpServer`: the tools of a Model Context Protocol server, over stdio or streamable HTTP."""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from apollia_core.errors import ApolliaError, BackendNotConfigured
from apollia_core.harness.tools import Output, Tool, ToolError, in_thread
from apollia_core.types import ToolSpec

if TYPE_CHECKING:
    from apollia_core.harness.ctx import Ctx
    from apollia_core.harness.mcp_connection import Connection


class McpServer:
    """A server to put in `tools=`: a command with its arguments, or an http(s) URL.

    It starts on first use and stops when the last context or `async with` that uses it closes.
    `only` names the tools to offer. `dangerous` names those that need approval, or is True or False for all;
    by default they are the ones that the server marks as destructive.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        url: str | None = None,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        dangerous: bool | Collection[str] | None = None,
        timeout: float | None = None,
        startup_timeout: float = 60.0,
    ) -> None:
        if url is None and isinstance(command, str) and command.startswith(("http://", "https://")):
            command, url = None, command
        if bool(command) == bool(url):
            raise ValueError("an MCP server needs either a command or a url")
        if url and urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("an MCP server's url must start with http:// or https://")
        for option, value in (("args", args), ("only", only), ("dangerous", dangerous)):
            if isinstance(value, str):
                raise ValueError(f"{option} must be a list, not one string")
        self.command = os.fspath(command or "")
        self.args = [os.fspath(argument) for argument in args]
        self.url = url
        self.name = name or (urlsplit(url).hostname if url else Path(self.command).stem) or "mcp"
        self.env = dict(env or {})
        self.cwd = None if cwd is None else os.fspath(cwd)
        self.headers = dict(headers or {})
        self.only = only
        self.dangerous = dangerous
        self.timeout = timeout
        self.startup_timeout = startup_timeout
        self._lock = threading.Lock()
        self._holders = 0
        self._connection: Connection | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> list[Self]:
        """Read the servers of an `mcpServers` JSON file. `${NAME}` and `${NAME:-default}` are expanded."""
        try:
            config = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        entries = config.get("mcpServers") if isinstance(config, dict) else None
        if not isinstance(entries, dict):
            raise ValueError(f"{path} has no 'mcpServers' object")
        servers = []
        for name, entry in entries.items():
            try:
                if not isinstance(entry, dict):
                    raise ValueError("the entry must be an object")
                if not entry.get("disabled"):
                    servers.append(cls(name=name, **_options(entry)))
            except ValueError as error:
                raise ValueError(f"{path}, server {name!r}: {error}") from None
        return servers

    def __repr__(self) -> str:
        return f"McpServer(name={self.name!r})"  # Everything else may hold a key.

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

    async def _call(self, name: str, ctx: Ctx, arguments: dict[str, Any]) -> Output:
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
        from apollia_core.harness.mcp_connection import Connection
    except ModuleNotFoundError as error:
        raise BackendNotConfigured("MCP needs an extra: pip install 'apollia_core[mcp]'") from error
    return Connection


_TEXT, _LIST, _TABLE = "a string", "a list of strings", "an object of strings"
_KEYS = {
    "command": _TEXT,
    "url": _TEXT,
    "cwd": _TEXT,
    "args": _LIST,
    "only": _LIST,
    "env": _TABLE,
    "headers": _TABLE,
}
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


def _options(entry: dict[str, Any]) -> dict[str, Any]:
    """Other programs share these files, so keys that we do not know are left alone."""
    if entry.get("type") == "sse":
        raise ValueError("the SSE transport is not supported; use the server's streamable HTTP address")
    options: dict[str, Any] = {}
    for key, kind in _KEYS.items():
        match entry.get(key):
            case None:
                pass
            case str(text) if kind is _TEXT:
                options[key] = _expand(text)
            case list(items) if kind is _LIST:
                options[key] = [_expand(item) for item in items]
            case dict(table) if kind is _TABLE:
                options[key] = {name: _expand(item) for name, item in table.items()}
            case _:
                raise ValueError(f"{key!r} must be {kind}")
    return options


def _expand(value: object) -> str:
    def lookup(found: re.Match[str]) -> str:
        if (text := os.environ.get(found[1], found[2])) is None:
            raise ValueError(f"the environment variable {found[1]} is not set")
        return text

    return _VARIABLE.sub(lookup, value) if isinstance(value, str) else json.dumps(value)
