"""Listens, serves the application with uvicorn, and drains."""

from __future__ import annotations

import asyncio
import resource
import socket
from collections.abc import Callable
from ipaddress import ip_address

import anyio
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from apollia_core.runtime import Runtime
from apollia_core.serve.app import create_app
from apollia_core.serve.settings import Settings

_KEEP_ALIVE_SECS = 75  # Longer than clients keep theirs, so that none reuses a connection as it closes.
_LAST_WORDS_SECS = 2
_ACCEPTED_AT_ONCE = 16


def bind(host: str, port: int, settings: Settings) -> socket.socket:
    """Claim the port. Connections are refused until the server runs."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        if not settings.api_key and not ip_address(address[0]).is_loopback:
            raise ValueError(f"{host} can be reached from other machines: set an API key in APOLLIA_API_KEY")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def _most_connections() -> int:
    """Some descriptors are kept for files, and for connections that are accepted but not counted yet."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(limit - 128, limit // 4) if limit > 0 else 1 << 20


def _connection_class(timeout_secs: float) -> type[asyncio.Protocol]:
    most = _most_connections()
    idle: dict[asyncio.Transport, None] = {}  # longest first

    # httptools sets no bound on headers, and drops the body of a request that offers an upgrade
    # to HTTP/2, as Java's client does by default.
    class Connection(H11Protocol):
        """Closes when a request's headers take too long. uvicorn alone would wait for ever.

        Past the limit, the connection that has been idle for longest makes room.
        """

        _headers_due: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_headers(True)
            if len(self.connections) > most:
                del idle[oldest := next(iter(idle))]
                oldest.abort()

        def on_response_complete(self) -> None:
            idle[self.transport] = None
            super().on_response_complete()
            if self.cycle is not None and not self.cycle.response_complete:  # The next one had arrived.
                idle.pop(self.transport, None)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._await_headers(self.cycle is None or self.cycle.response_complete)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._await_headers(False)

        def _await_headers(self, are_awaited: bool) -> None:
            if are_awaited:
                idle.setdefault(self.transport)
                self._headers_due = self._headers_due or self.loop.call_later(
                    timeout_secs, self.transport.close
                )
                return
            idle.pop(self.transport, None)
            if self._headers_due:
                self._headers_due.cancel()
                self._headers_due = None

    return Connection


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT it takes no new request, and gives the others `drain_secs` to finish."""

    def __init__(
        self, runtime: Runtime, settings: Settings, *, drain_secs: int, on_ready: Callable[[str], None]
    ) -> None:
        config = uvicorn.Config(
            create_app(runtime, settings),
            loop="asyncio",
            http=_connection_class(settings.client_timeout_secs),
            ws="none",
            backlog=_ACCEPTED_AT_ONCE,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECS,
            timeout_graceful_shutdown=drain_secs + _LAST_WORDS_SECS,
        )
        super().__init__(config)
        self._runtime = runtime
        self._drain_secs = drain_secs
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # asyncio has one setting for both.
            host, port = listener.getsockname()[:2]
            self._on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._end_stragglers)
            await super().shutdown(sockets)
            tasks.cancel_scope.cancel()

    async def _end_stragglers(self) -> None:
        await anyio.sleep(self._drain_secs)
        await self._runtime.aclose()  # Each gets an error that says so, rather than a cut connection.
