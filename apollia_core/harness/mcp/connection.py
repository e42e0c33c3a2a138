"""One connection to an MCP server, on a thread and an event loop of its own.

The SDK's client must be opened and closed by one task. Here that task is ours, so callers can open, call
and close from any task, loop or thread, and cancelling one of them cannot interrupt the server's shutdown.
"""

from __future__ import annotations

import asyncio
import contextvars
import json
import math
import os
import tempfile
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any, TextIO

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from apollia_core.errors import ApolliaError
from apollia_core.harness.mcp.settings import ServerSettings
from apollia_core.harness.secrets import redact
from apollia_core.harness.tools.tool import Output, ToolError, in_thread

_MOST_PAGES = 1000
_STDERR_TAIL = 1000


class Connection:
    def __init__(self, server: ServerSettings) -> None:
        self.lost = False
        self._server = server
        self._refusal = ""  # The SDK's errors leave out the HTTP status.
        self._ready: Future[tuple[Client, list[types.Tool]]] = Future()
        self._stop = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=f"apollia-mcp-{server.name}", daemon=True)
        self._thread.start()

    async def tools(self) -> list[types.Tool]:
        return (await self._started())[1]

    async def call(self, name: str, arguments: dict[str, Any]) -> Output:
        client, _ = await self._started()
        pending: Future[types.CallToolResult] | None = None
        try:
            # In an empty context: the caller's would tell anyio that the call runs under trio.
            work = client.call_tool(name, arguments)
            pending = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)
            result = await in_thread(pending.result)
        except Exception as error:
            self.lost |= isinstance(error, ConnectionClosedError | SessionNotFoundError)
            raise self._failure("failed", error) from None
        finally:
            if pending:
                pending.cancel()  # After a timeout, this tells the server to stop.
        content = "\n".join(map(_text, result.content))
        if not content and result.structured_content is not None:
            content = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(content or "the tool failed")
        return Output(content, result.structured_content)

    async def aclose(self) -> None:
        with suppress(RuntimeError):  # The loop has ended already.
            self._loop.call_soon_threadsafe(self._stop.set)
        with anyio.CancelScope(shield=True):
            await in_thread(self._thread.join)

    async def _started(self) -> tuple[Client, list[types.Tool]]:
        return self._ready.result() if self._ready.done() else await in_thread(self._ready.result)

    def _run(self) -> None:
        # The server's stderr goes to a file: it explains a failed start, and stays off the terminal.
        with tempfile.TemporaryFile("w+", errors="replace") as stderr:
            cause: BaseException = ConnectionError("it was closed")
            try:
                with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                    runner.run(self._serve_until_stopped(stderr))
            except Exception as error:
                cause = error
            self.lost = True
            if not self._ready.done():
                stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _STDERR_TAIL))
                self._ready.set_exception(self._failure("could not start", cause, stderr.read()))

    async def _serve_until_stopped(self, stderr: TextIO) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._serve, stderr)
            await self._stop.wait()
            tasks.cancel_scope.cancel()

    async def _serve(self, stderr: TextIO) -> None:
        server = self._server
        with anyio.move_on_after(server.startup_timeout) as startup:
            async with AsyncExitStack() as stack:
                if server.url:
                    # No read timeout: each call has its own.
                    http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(30, read=None))
                    http.event_hooks["response"].append(self._note_status)
                    transport = streamable_http_client(
                        server.url,
                        http_client=await stack.enter_async_context(http),
                        keep_open_on_network_error=True,
                    )
                else:
                    process = StdioServerParameters(
                        command=server.command, args=server.args, env=server.env, cwd=server.cwd
                    )
                    transport = stdio_client(process, stderr)
                client = await stack.enter_async_context(Client(transport))
                tools = await _list_tools(client)
                startup.deadline = math.inf
                self._ready.set_result((client, tools))
                await anyio.sleep_forever()
        raise TimeoutError(f"no answer within {server.startup_timeout:g} s")

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._refusal = f" (HTTP {response.status_code})" if response.is_error else ""

    def _failure(self, what: str, error: BaseException, stderr: str = "") -> ApolliaError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        server = self._server
        words = [word for value in server.headers.values() for word in value.split()]
        details = f"{str(error) or type(error).__name__}{self._refusal}\n{stderr}".rstrip()
        details = redact(details, [server.url or "", *server.env.values(), *words])
        return ApolliaError(f"MCP server {server.name!r} {what}: {details}")


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    if client.server_capabilities.tools is None:
        return tools
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has more than {_MOST_PAGES} pages")


def _text(block: types.ContentBlock) -> str:
    """A tool result holds text only, so other content is named in its place."""
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case (
            types.ResourceLink(uri=uri) | types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri))
        ):
            return f"[resource: {uri}]"
    return f"[{block.type} content, not shown]"
