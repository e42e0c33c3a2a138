"""Carries a request to the service and its reply back, within the server's limits.

A request holds a place from before its body is read until its reply is sent, so the places bound memory
too. A client that leaves or stalls loses its place, and its work stops.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress

import anyio
from anyio.abc import TaskGroup
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from apollia_core.serve.access_log import STATUS, WORK
from apollia_core.serve.metrics import Metrics
from apollia_core.serve.parts import EVENT_STREAM, ApiError, Part, failure
from apollia_core.serve.service import Endpoint, Service
from apollia_core.serve.settings import Settings

_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", f"{EVENT_STREAM}; charset=utf-8".encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the pieces back.
]


class Relay:
    def __init__(self, service: Service, settings: Settings, metrics: Metrics) -> None:
        self._service = service
        self._settings = settings
        self._metrics = metrics
        self._in_flight = 0
        metrics.in_flight.set_function(lambda: self._in_flight)

    async def __call__(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        reply = _Reply(scope, receive, send, self._settings)
        async with anyio.create_task_group() as tasks:
            try:
                with suppress(ClientDisconnect):
                    await self._serve(endpoint, Request(scope, receive), reply, tasks)
            finally:
                scope[STATUS] = reply.status
                self._metrics.requests.labels(endpoint, reply.status).inc()
                if reply.status == 200:
                    self._metrics.first_part.labels(endpoint).observe(reply.began - reply.arrived)
                    self._metrics.duration.labels(endpoint).observe(time.perf_counter() - reply.arrived)
            tasks.cancel_scope.cancel()

    async def _serve(self, endpoint: Endpoint, request: Request, reply: _Reply, tasks: TaskGroup) -> None:
        try:
            with (
                self._place()
            ):  # Given up with no wait after the last byte: the client may ask again at once.
                body = await self._read(request)
                tasks.start_soon(_cancel_on_disconnect, request.receive, tasks.cancel_scope)
                async with aclosing(self._service.answer(endpoint, body)) as parts:
                    async for part in parts:
                        if part.body:
                            await reply.write(part)
                        else:
                            tasks.start_soon(reply.keep_alive, tasks.cancel_scope)
                await reply.end()
        except ApiError as error:
            await reply.write(failure(error))

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self._in_flight >= self._settings.max_requests:
            message = f"the server is busy with {self._in_flight} requests, which is its limit"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def _read(self, request: Request) -> bytes:
        limit, seconds = self._settings.max_body_bytes, self._settings.client_timeout_secs
        body = bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            with anyio.move_on_after(seconds) as deadline:
                async with aclosing(request.stream()) as chunks:
                    async for chunk in chunks:
                        body += chunk
                        if len(body) > limit:
                            break
                    else:
                        return bytes(body)
            if deadline.cancelled_caught:
                raise ApiError(408, f"the body did not arrive within {seconds:g} s", code="request_timeout")
        raise ApiError(413, f"the body is over the limit of {limit} bytes", code="request_too_large")


async def _cancel_on_disconnect(receive: Receive, work: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


class _Reply:
    """The head waits for the first part or comment, so that whatever fails until then has an HTTP status."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self.status = _CLIENT_LEFT  # until the reply has been sent, or has failed
        self.arrived = self.began = time.perf_counter()
        self._scope = scope
        self._receive = receive
        self._send = send
        self._settings = settings
        self._has_begun = self._is_streaming = self._has_ended = False
        self._written_at = self.arrived
        self._writing = anyio.Lock(fast_acquire=True)

    async def write(self, part: Part) -> None:
        if not self._has_begun:
            self._has_begun, self.began = True, time.perf_counter()
        if part.usage:
            self._scope[WORK] = part.usage, self.began - self.arrived
        async with self._writing:
            if not self._is_streaming and part.media_type != EVENT_STREAM:
                self._has_ended = True
                await part.response()(self._scope, self._receive, self._send_in_time)
                self.status = part.status
                return
            if part.status != 200:
                self.status = part.status
            await self._stream(part.event or part.body)

    async def keep_alive(self, work: anyio.CancelScope) -> None:
        """Clients and proxies give up on a stream that is silent while a long prompt is read."""
        silence = self._settings.keep_alive_secs
        with suppress(ClientDisconnect):
            while True:
                await anyio.sleep(self._written_at + silence - time.perf_counter())
                async with self._writing:
                    if self._has_ended:
                        return
                    if time.perf_counter() >= self._written_at + silence:
                        await self._stream(b": keep-alive\n\n")
        work.cancel()

    async def end(self) -> None:
        async with self._writing:
            self._has_ended = True
            if self._is_streaming:
                if self.status == _CLIENT_LEFT:
                    self.status = 200
                await self._send_in_time({"type": "http.response.body"})

    async def _stream(self, body: bytes) -> None:
        if not self._is_streaming:
            await self._send_in_time(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
            self._is_streaming = True
        await self._send_in_time({"type": "http.response.body", "body": body, "more_body": True})
        self._written_at = time.perf_counter()

    async def _send_in_time(self, message: Message) -> None:
        try:
            with anyio.fail_after(self._settings.client_timeout_secs):
                await self._send(message)
        except OSError:  # A timeout, or how newer ASGI servers tell of a closed connection.
            raise ClientDisconnect from None
