"""One connection to an MCP server, on a thread and an event loop of its own.

The SDK's client must be opened and closed by one task. Here that task is ours, so callers can open, call
and close from any task, loop or thread, and cancelling one of them cannot interrupt the server's shutdown.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import os
import tempfile
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from queue import SimpleQueue
from typing import Any, TextIO, TypeAlias, TypeVar

import anyio
import httpx2
from anyio.abc import TaskStatus
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from apollia_core.errors import ApolliaError
from apollia_core.harness.mcp.content import output_of
from apollia_core.harness.mcp.settings import ServerSettings
from apollia_core.harness.secrets import SHORT, redact
from apollia_core.harness.tools.tool import Invocation, Output, Progress, in_thread

T = TypeVar("T")
_News: TypeAlias = SimpleQueue[tuple[float, float | None, str | None] | None]  # None ends it

_MOST_PAGES = 1000
_STDERR_TAIL = 1000


class Connection:
    def __init__(self, server: ServerSettings, on_change: Callable[[], None]) -> None:
        self.lost = False
        self._server = server
        self._on_change = on_change
        self._tools: list[types.Tool] = []
        self._stale = False
        self._refusal = ""  # The SDK's errors leave out the HTTP status.
        self._ready: Future[Client] = Future()
        self._stop = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=f"apollia-mcp-{server.name}", daemon=True)
        self._thread.start()

    async def tools(self) -> tuple[list[types.Tool], str]:
        """The server's tools, and its instructions for the model."""
        client = await self._started()
        if self._stale:
            self._stale = False
            try:
                listing = asyncio.wait_for(_list_tools(client), self._server.startup_timeout)
                self._tools = await self._ask(listing, SimpleQueue(), None)
            except BaseException:
                self._stale = True
                raise
        return self._tools, client.instructions or ""

    async def call(self, name: str, invocation: Invocation) -> Output:
        client = await self._started()
        news: _News = SimpleQueue()

        async def report(progress: float, total: float | None, message: str | None) -> None:
            news.put((progress, total, message))

        work = client.call_tool(name, invocation.arguments, progress_callback=report)
        return output_of(await self._ask(work, news, invocation.on_progress))

    async def _ask(self, work: Coroutine[Any, Any, T], news: _News, on_progress: Progress | None) -> T:
        """Run `work` on the connection's loop, and pass on its `news` on the caller's."""
        try:
            # In an empty context: the caller's would tell anyio that the call runs under trio.
            pending = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)
        except RuntimeError as error:  # The loop has ended.
            work.close()
            raise self._failure("failed", error) from None
        pending.add_done_callback(lambda _: news.put(None))
        try:
            while (progress := await in_thread(news.get)) and on_progress:
                on_progress(*progress)
        finally:
            pending.cancel()  # After a timeout, this tells the server to stop.
        try:
            return pending.result()
        except Exception as error:
            self.lost |= isinstance(error, ConnectionClosedError | SessionNotFoundError)
            raise self._failure("failed", error) from None

    async def aclose(self) -> None:
        with suppress(RuntimeError):  # The loop has ended already.
            self._loop.call_soon_threadsafe(self._stop.set)
        with anyio.CancelScope(shield=True):
            await in_thread(self._thread.join)

    async def _started(self) -> Client:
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
                if server.url and server.sse:
                    transport = sse_client(server.url, server.headers, 30, sse_read_timeout=math.inf)
                elif server.url:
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
                client = await stack.enter_async_context(Client(transport, message_handler=self._notified))
                tasks = await stack.enter_async_context(anyio.create_task_group())
                if (offer := client.server_capabilities.tools) and offer.list_changed:
                    await tasks.start(self._listen, client)
                self._tools = await _list_tools(client)
                startup.deadline = math.inf
                self._ready.set_result(client)
                await anyio.sleep_forever()
        raise TimeoutError(f"no answer within {server.startup_timeout:g} s")

    async def _listen(self, client: Client, task_status: TaskStatus[None]) -> None:
        """Since 2026, a server announces changes only to a client that subscribes."""
        started = False
        with suppress(ListenNotSupportedError, MCPError, SubscriptionLost):
            async with client.listen(tools_list_changed=True) as changes:
                task_status.started()
                started = True
                async for _ in changes:
                    self._changed()
        if not started:
            task_status.started()

    async def _notified(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changed()

    def _changed(self) -> None:
        self._stale = True
        self._on_change()

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._refusal = f" (HTTP {response.status_code})" if response.is_error else ""

    def _failure(self, what: str, error: BaseException, stderr: str = "") -> ApolliaError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        server = self._server
        words = [word for value in server.headers.values() for word in value.split()]
        details = f"{str(error) or type(error).__name__}{self._refusal}\n{stderr}".rstrip()
        private = [server.url or "", *server.env.values(), *words]
        details = redact(details, [value for value in private if len(value) >= SHORT])
        return ApolliaError(f"MCP server {server.name!r} {what}: {details}")


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    if client.server_capabilities.tools is None:
        return tools
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor, cache_mode="refresh")
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has more than {_MOST_PAGES} pages")
