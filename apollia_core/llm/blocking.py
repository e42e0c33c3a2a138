"""`runtime.blocking`: the calls of `LlmProxy`, and any other async call, for plain threads."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

import anyio
from anyio.from_thread import BlockingPortal

from apollia_core.errors import ApolliaError
from apollia_core.llm.batches import Batch, Placed
from apollia_core.llm.proxy import LlmProxy, Messages
from apollia_core.llm.request import Options
from apollia_core.llm.stream import LlmStream
from apollia_core.types import LlmResponse, ReplyEvent

P = ParamSpec("P")
T = TypeVar("T")


class BackgroundLoop:
    """An event loop on its own thread, started by the first call and shared by all callers."""

    # anyio's start_blocking_portal() hangs the interpreter's exit unless someone has left its block.

    _running: tuple[threading.Thread, BlockingPortal] | None

    def __init__(self) -> None:
        self._stopped = False
        self._forget_thread()

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        return _result(self.start(function))

    def start(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        with self._own_lock():
            if self._stopped:
                raise ApolliaError("the runtime is closed")
            if self._running is None:
                self._running = _start_loop()
                weakref.finalize(self, _abandon, self._running[1], self._process).atexit = False
            return self._running[1].start_task_soon(function)

    def stop(self) -> None:
        with self._own_lock():
            running, self._running, self._stopped = self._running, None, True
        if running:
            thread, portal = running
            portal.start_task_soon(portal.stop, True)
            thread.join()

    def _own_lock(self) -> threading.Lock:
        if self._process != os.getpid():  # A fork takes no thread along, and may leave the lock held.
            self._forget_thread()
        return self._lock

    def _forget_thread(self) -> None:
        self._lock = threading.Lock()
        self._running = None
        self._process = os.getpid()


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except BaseException:
        if future.cancelled():
            raise ApolliaError("the runtime was closed during the call") from None
        future.cancel()  # Ctrl-C must stop the work too.
        raise


def _abandon(portal: BlockingPortal, process: int) -> None:
    """The finaliser may be running on the loop's own thread, which the portal refuses."""

    def stop() -> None:
        with suppress(RuntimeError):  # It was stopped before.
            portal.start_task_soon(portal.stop, True)

    if process == os.getpid():
        threading.Thread(target=stop, name="apollia-close", daemon=True).start()


def _start_loop() -> tuple[threading.Thread, BlockingPortal]:
    started: Future[BlockingPortal] = Future()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    def run() -> None:
        try:
            anyio.run(serve)
        except Exception as error:  # Such as having no file descriptor left for a loop.
            started.set_exception(error)

    thread = threading.Thread(target=run, name="apollia-blocking", daemon=True)
    thread.start()
    return thread, started.result()


def _blocking(
    method: Callable[Concatenate[LlmProxy, P], Awaitable[T]],
) -> Callable[Concatenate[BlockingLlm, P], T]:
    @functools.wraps(method)
    def call(self: BlockingLlm, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._loop.call(functools.partial(method, self._llm, *args, **kwargs))

    return call


class BlockingStream:
    """An `LlmStream` for a `for` loop. As there, leaving the loop stops the backend."""

    def __init__(self, stream: LlmStream, loop: BackgroundLoop) -> None:
        self._stream = stream
        self._loop = loop
        self._stepped: Iterator[str] | None = None

    @property
    def response(self) -> LlmResponse | None:
        return self._stream.response

    def __iter__(self) -> Iterator[str]:
        return self._stepped or _read(self._stream.__aiter__, self._loop)

    def events(self) -> Iterator[ReplyEvent]:
        return _read(self._stream.events, self._loop)

    def __next__(self) -> str:
        self._stepped = iter(self)
        return next(self._stepped)

    def close(self) -> None:
        self._loop.call(self._stream.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _read(start: Callable[[], AsyncIterator[T]], loop: BackgroundLoop) -> Iterator[T]:
    pieces = start()  # Dropped with this generator, and then finalised by the loop that ran it.

    async def read() -> T | None:
        return await anext(pieces, None)

    while (piece := loop.call(read)) is not None:
        yield piece


def _as_completed(batch: Batch, loop: BackgroundLoop) -> Generator[Placed, None, None]:
    results = SimpleQueue[Placed | None]()
    future = loop.start(functools.partial(batch.run, results.put))
    future.add_done_callback(lambda _: results.put(None))
    try:
        yield from iter(results.get, None)
        _result(future)
    finally:
        future.cancel()


class BlockingLlm:
    def __init__(self, llm: LlmProxy, loop: BackgroundLoop) -> None:
        self._llm = llm
        self._loop = loop

    complete = _blocking(LlmProxy.complete)
    complete_many = _blocking(LlmProxy.complete_many)
    complete_raw = _blocking(LlmProxy.complete_raw)
    choose = _blocking(LlmProxy.choose)
    sample = _blocking(LlmProxy.sample)
    preview = _blocking(LlmProxy.preview)
    count_tokens = _blocking(LlmProxy.count_tokens)
    tokenize = _blocking(LlmProxy.tokenize)
    detokenize = _blocking(LlmProxy.detokenize)
    chat = _blocking(LlmProxy.chat)
    embed = _blocking(LlmProxy.embed)
    embed_many = _blocking(LlmProxy.embed_many)
    rerank = _blocking(LlmProxy.rerank)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for any async call of this library, as in `run(react(ctx, system, user))`."""
        if not isinstance(work, Coroutine):
            raise ValueError(f"run takes what an async call returns, not {type(work).__name__}")
        try:
            return self._loop.call(lambda: work)
        except ApolliaError:
            if inspect.getcoroutinestate(work) == inspect.CORO_CREATED:  # The runtime is closed.
                work.close()
            raise

    def stream(self, messages: Messages, **options: Unpack[Options]) -> BlockingStream:
        return BlockingStream(self._llm.stream(messages, **options), self._loop)

    def stream_raw(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> BlockingStream:
        return BlockingStream(self._llm.stream_raw(prompt, **options), self._loop)

    def as_completed(
        self, message_lists: Iterable[Messages], **options: Any
    ) -> Generator[Placed, None, None]:
        """For a `for` loop. Leaving it stops the calls that remain."""
        return _as_completed(self._llm.as_completed(message_lists, **options), self._loop)
