"""A backend that plays back given replies, for testing agents without a model."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from anyio.lowlevel import checkpoint

from apollia_core.backends.pricing import FREE
from apollia_core.errors import BackendError, BackendNotConfigured
from apollia_core.types import Finished, MalformedCall, ReplyEvent, Request, TextDelta, ToolCall, Usage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Part: TypeAlias = str | ToolCall | MalformedCall | Exception
Reply: TypeAlias = Part | Sequence[Part]

_WORD = re.compile(r"\s*\S+|\s+")


class ScriptedBackend:
    """Gives one reply per request, in order: text, a `ToolCall`, an exception to raise, or a list of them.

    Text is streamed word by word. Usage counts a token per message sent and per word or call received,
    and `max_tokens` cuts a reply by the same count.
    """

    price = FREE

    def __init__(self, replies: Iterable[Reply], *, context_length: int | None = None) -> None:
        if isinstance(replies, str):
            raise ValueError("replies must be a list, with one entry per request")
        self.context_length = context_length
        self._replies = iter(replies)
        self._received: list[tuple[Request, int]] = []
        self._requests: list[Request] = []

    @property
    def requests(self) -> list[Request]:
        """What was sent, each request as it was at the time."""
        # Histories only grow, so a length is a snapshot, and copying can wait until someone looks.
        for request, length in self._received[len(self._requests) :]:
            self._requests.append(replace(request, messages=request.messages[:length]))
        return self._requests

    async def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        sent = len(request.messages)
        self._received.append((request, sent))
        reply = next(self._replies, None)
        if reply is None:
            raise BackendError(f"the script has no reply for request {len(self._received)}")
        await checkpoint()
        written = 0
        called = False
        for part in reply if isinstance(reply, list | tuple) else [reply]:
            if isinstance(part, Exception):
                raise part
            if not isinstance(part, str | ToolCall | MalformedCall):
                raise ValueError(f"a reply is a str, a ToolCall or a list of them, not {type(part).__name__}")
            events: Iterable[ReplyEvent]
            events = map(TextDelta, _WORD.findall(part)) if isinstance(part, str) else [part]
            for event in events:
                if written == request.max_tokens:
                    yield Finished("max_tokens", Usage(sent, written))
                    return
                written += 1
                yield event
            called |= isinstance(part, ToolCall)
        yield Finished("tool_use" if called else "end_turn", Usage(sent, written))

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        raise BackendNotConfigured("a ScriptedBackend cannot embed")

    async def aclose(self) -> None:
        pass
