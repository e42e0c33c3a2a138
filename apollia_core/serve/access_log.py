"""One line for each request, with no content: a query may hold a key, so not even that."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Keys of the ASGI scope, where the application leaves what only it knows.
STATUS = "apollia.status"  # A stream can fail after its head has said 200.
WORK = "apollia.work"  # a `Usage`, and the seconds until the reply began

_POLLED = ("/health", "/metrics")

logger = logging.getLogger("apollia_core.serve.access")


@dataclass(frozen=True, slots=True)
class AccessLog:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        level = logging.DEBUG if scope.get("path", "").endswith(_POLLED) else logging.INFO
        if scope["type"] != "http" or not logger.isEnabledFor(level):
            return await self.app(scope, receive, send)

        async def noting(message: Message) -> None:
            if "status" in message:
                scope[STATUS] = message["status"]
            await send(message)

        arrived = time.perf_counter()
        try:
            await self.app(scope, receive, noting)
        finally:
            line = f"{quote(scope['method'][:16])} {quote(scope['path'][:100])} {scope.get(STATUS, 500)}"
            if WORK in scope:
                usage, waited = scope[WORK]
                line += f" prompt_tokens={usage.prompt_tokens} cached_tokens={usage.cached_tokens}"
                line += f" completion_tokens={usage.completion_tokens} first_byte_ms={waited * 1000:.0f}"
            logger.log(level, "%s total_ms=%.0f", line, (time.perf_counter() - arrived) * 1000)
