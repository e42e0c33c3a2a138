"""A reply in progress."""

from __future__ import annotations

import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass
from typing import Any, Self

from apollia_core.errors import ApolliaError
from apollia_core.types import LlmResponse, ReplyEvent


@dataclass(slots=True)
class Outcome:
    """Where the generator leaves its response. A reference to the stream would make a cycle."""

    response: LlmResponse | None = None


class LlmStream:
    """`async for` gives the text as it is written; `events()` gives reasoning and tool calls too.

    Only the loop that reads the reply holds its generator, so leaving that loop in any way finalises it
    and stops the backend, even while this object is still referenced.
    """

    def __init__(self, run: Callable[[Outcome, bool], AsyncGenerator[Any, None]]) -> None:
        self._run = run  # takes `text_only`
        self._outcome = Outcome()
        self._started: weakref.ref[AsyncGenerator[Any, None]] | None = None
        self._stepped: AsyncGenerator[str, None] | None = None  # kept alive between calls of anext()

    @property
    def response(self) -> LlmResponse | None:
        """The whole reply, once the stream has ended."""
        return self._outcome.response

    def events(self) -> AsyncGenerator[ReplyEvent, None]:
        return self._start(text_only=False)

    def __aiter__(self) -> AsyncGenerator[str, None]:
        return self._stepped or self._start(text_only=True)

    async def __anext__(self) -> str:
        self._stepped = aiter(self)
        return await anext(self._stepped)

    def _start(self, *, text_only: bool) -> AsyncGenerator[Any, None]:
        if self._started is not None:
            raise ApolliaError("a stream can be read only once")
        generator = self._run(self._outcome, text_only)
        self._started = weakref.ref(generator)
        return generator

    async def aclose(self) -> None:
        """Stop the backend's work."""
        if generator := self._started() if self._started else aiter(self):
            await generator.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        """Agents written for Apollia OS may await a stream before they read it."""
        return self.__aenter__().__await__()
