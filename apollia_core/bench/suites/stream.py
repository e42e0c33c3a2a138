"""TokenStream against anyio's memory stream: one thread writes tokens and an event loop reads them."""

from __future__ import annotations

import codecs
import itertools
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from functools import partial

import anyio
import anyio.from_thread
import anyio.to_thread

from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.streaming import TokenStream

RATE = Metric("throughput", "tokens/s", "higher")
ANYIO = "anyio memory stream"

# "é" is cut in two, as byte-level vocabularies do.
PIECES = (b"The", b" parcel", b" left", b" Orl", b"\xc3", b"\xa9ans", b" on", b" Monday", b".", b"\n")
_ANYIO_BUFFER = 4096


def run(report: Report) -> None:
    count = 5_000 if report.settings.quick else 20_000
    report.interleave(
        "one writer thread",
        {
            # Ours gets more tokens, so that its run is long enough to time.
            OURS: partial(measure, through_token_stream, 50 * count),
            ANYIO: partial(measure, through_memory_stream, count),
        },
    )


def measure(transport: Callable[[Sequence[bytes]], Awaitable[str]], count: int) -> Sample:
    pieces = list(itertools.islice(itertools.cycle(PIECES), count))

    async def timed() -> float:
        start = time.perf_counter()
        text = await transport(pieces)
        elapsed = time.perf_counter() - start
        if text != b"".join(pieces).decode():
            raise AssertionError("the text that was read is not the text that was written")
        return elapsed

    return {RATE: count / anyio.run(timed)}


async def through_token_stream(pieces: Sequence[bytes]) -> str:
    stream = TokenStream()

    def write() -> None:
        for piece in pieces:
            stream.write(piece)
        stream.close()

    return await _read(stream, write)


async def through_memory_stream(pieces: Sequence[bytes]) -> str:
    send, receive = anyio.create_memory_object_stream[str](_ANYIO_BUFFER)
    decode = codecs.getincrementaldecoder("utf-8")().decode

    def write() -> None:
        for piece in pieces:
            text = decode(piece)
            try:  # The cheaper of anyio's two ways in from a thread, whenever there is room.
                anyio.from_thread.run_sync(send.send_nowait, text)
            except anyio.WouldBlock:
                anyio.from_thread.run(send.send, text)
        anyio.from_thread.run_sync(send.close)

    with receive:
        return await _read(receive, write)


async def _read(stream: AsyncIterable[str], write: Callable[[], None]) -> str:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, write)
        text = "".join([chunk async for chunk in stream])
    return text
