"""Keep-alive connections. They belong to an event loop, so each loop that calls gets its own client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import EventLoopToken, current_token

if TYPE_CHECKING:
    from httpx2 import AsyncClient


class ClientPool:
    # Each client is held by a suspended async generator, because asyncio and trio both finalise one on
    # its own loop: when it is dropped, from whatever thread, and when the loop shuts down.

    def __init__(self, create: Callable[[], AsyncClient]) -> None:
        self._create = create
        self._clients: dict[EventLoopToken, tuple[AsyncClient, AsyncGenerator[None, None]]] = {}

    async def client(self) -> AsyncClient:
        loop = current_token()
        if entry := self._clients.get(loop):
            return entry[0]
        client = self._create()
        holder = self._hold(loop, client)
        self._clients[loop] = client, holder
        await anext(holder)
        return client

    async def _hold(self, loop: EventLoopToken, client: AsyncClient) -> AsyncGenerator[None, None]:
        clients = self._clients
        try:
            yield
        finally:
            clients.pop(loop, None)
            with anyio.CancelScope(shield=True):
                await client.aclose()

    async def aclose(self) -> None:
        clients, self._clients = self._clients, {}
        own = clients.pop(current_token(), None)
        clients.clear()
        if own:
            await own[1].aclose()
