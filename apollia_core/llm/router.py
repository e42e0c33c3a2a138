"""Picks the backend for a call, and is the only layer that retries or falls back."""

from __future__ import annotations

import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from apollia_core.backends.base import CALLER, FEATURES, Backend, Caller
from apollia_core.errors import ApolliaError, BackendError, BackendNotConfigured, ContextOverflow
from apollia_core.types import ReplyEvent, Request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from apollia_core.embedding.embedder import Embedder, Kind
    from apollia_core.embedding.reranker import Reranker

T = TypeVar("T")
Events = AsyncGenerator[ReplyEvent, None]

LOCAL = "local"
DEFAULT_RETRIES = 2
FIRST_BACKOFF_SECS = 0.5
MAX_BACKOFF_SECS = 8.0
MAX_RETRY_AFTER_SECS = 60.0  # A server that asks for more is treated as down.

logger = logging.getLogger(__name__)


class LlmRouter:
    def __init__(
        self,
        backends: Mapping[str, Backend],
        *,
        embedder: Callable[[], Embedder],
        reranker: Callable[[], Reranker],
        default: str | None = None,
        fallback: Sequence[str] = (),
        context_length: int | None = None,
    ) -> None:
        self.backends = dict(backends)
        self.closed = False
        self._embedder = embedder
        self.reranker = reranker
        self._context_length = context_length  # for a backend that does not know its own
        if isinstance(fallback, str):
            raise ValueError(f"fallback must be a list of names, such as [{fallback!r}]")
        for key, name in [("default_backend", default), *(("fallback", name) for name in fallback)]:
            if name is not None and name not in backends:
                raise ValueError(f"{key} names {name!r}, but the backends are {list(backends)}")
        if default is None and LOCAL in backends:
            default = LOCAL
        elif default is None and len(backends) == 1:
            (default,) = backends
        self.default = default or ""
        self._route = list(dict.fromkeys([self.default, *fallback]))

    def route(self, backend: str | None) -> list[str]:
        """The names to try, in order. A caller who names a backend gets no other."""
        names = self._route if backend is None else [backend]
        self.backend(names[0])
        return names

    def backend(self, name: str) -> Backend:
        self.ensure_open()
        if name in self.backends:
            return self.backends[name]
        if name == LOCAL or not (name or self.backends):
            raise BackendNotConfigured("no local model is configured: pass Runtime(model=...)")
        if not name:
            raise BackendNotConfigured(
                f"choose one of {list(self.backends)} with backend=, or with Runtime(default_backend=...)"
            )
        raise BackendNotConfigured(f"no backend is named {name!r}; there are {list(self.backends)}")

    def context_length(self, backend: str | None) -> int | None:
        return self.backend(self.route(backend)[0]).context_length or self._context_length

    def ensure_open(self) -> None:
        if self.closed:
            raise ApolliaError("the runtime is closed")

    async def start(
        self, request: Request, names: Sequence[str], caller: Caller
    ) -> tuple[str, ReplyEvent, Events]:
        """Get a first event out of one of `names`. Past that point nothing is tried twice."""
        for name in names:
            backend = self.backend(name)
            _check_features(name, backend, request)
            try:
                return name, *await self._retrying(name, partial(_first_event, backend, request, caller))
            except (BackendError, ContextOverflow) as error:
                if name == names[-1]:
                    raise
                logger.warning("backend %r failed, falling back: %s", name, error)
        raise AssertionError("a route is never empty")

    async def embed(
        self, texts: Sequence[str], kind: Kind, name: str | None, caller: Caller
    ) -> NDArray[np.float32]:
        """There is no fallback here: two models' vectors cannot be compared."""
        if name is None or name == LOCAL:
            return await self._embedder().embed(texts, kind=kind)
        backend = self.backend(name)
        return await self._retrying(name, lambda: _on_behalf(caller, backend.embed(texts)))

    async def ask(self, name: str | None, method: str, caller: Caller, *arguments: object) -> Any:
        """Call one of the methods that a backend need not have."""
        name = self.route(name)[0]
        if (function := getattr(self.backends[name], method, None)) is None:
            raise BackendNotConfigured(f"the backend {name!r} has no {method}")
        return await self._retrying(name, lambda: _on_behalf(caller, function(*arguments)))

    async def _retrying(self, name: str, attempt: Callable[[], Awaitable[T]]) -> T:
        for retries in range(getattr(self.backends[name], "max_retries", DEFAULT_RETRIES)):
            try:
                return await attempt()
            except BackendError as error:
                if not error.retryable or (error.retry_after or 0) > MAX_RETRY_AFTER_SECS:
                    raise
                delay = _delay(retries, error.retry_after)
                logger.info("backend %r failed, retrying in %.1f s: %s", name, delay, error)
            await anyio.sleep(delay)
            self.ensure_open()
        return await attempt()


def _check_features(name: str, backend: Backend, request: Request) -> None:
    """A backend that knows nothing of a field would drop it in silence."""
    for feature in FEATURES:
        value = getattr(request, feature)
        if value is not None and value is not False and feature not in getattr(backend, "features", ()):
            setting = value.kind if feature == "pattern" else feature
            raise ValueError(f"{setting} cannot be sent: the backend {name!r} does not support it")


def _delay(retries: int, retry_after: float | None) -> float:
    if retry_after is not None:
        return retry_after * random.uniform(1, 1.25)
    return min(FIRST_BACKOFF_SECS * 2.0**retries, MAX_BACKOFF_SECS) * random.uniform(0.5, 1)


async def _on_behalf(caller: Caller, work: Awaitable[T]) -> T:
    token = CALLER.set(caller)
    try:
        return await work
    except ApolliaError as error:  # It is about to be logged or shown.
        error.args = (caller.redact(str(error)),)
        raise
    finally:
        CALLER.reset(token)


async def _first_event(backend: Backend, request: Request, caller: Caller) -> tuple[ReplyEvent, Events]:
    events = backend.generate(request)
    return await next_event(events, caller), events


async def next_event(events: Events, caller: Caller) -> ReplyEvent:
    try:
        return await _on_behalf(caller, anext(events))
    except StopAsyncIteration:
        raise BackendError("the reply ended before it was complete", retryable=True) from None
