"""Many calls side by side. A failure stays with its own call."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import TypeAlias

import anyio

from apollia_core.errors import ApolliaError, BackendError, InvalidRequest
from apollia_core.llm.request import Options
from apollia_core.schemas.limits import MAX_REPLIES
from apollia_core.types import LlmResponse

Result: TypeAlias = LlmResponse | ApolliaError
Placed: TypeAlias = tuple[int, Result]

MAX_CONCURRENCY = 64


class Batch:
    """`async with` starts the calls, and gives their results as they finish. Leaving it stops the rest."""

    def __init__(self, calls: Sequence[Callable[[], Awaitable[LlmResponse]]], width: int, progress: bool):
        if not isinstance(width, int) or width < 1:
            raise ValueError(f"max_concurrency must be a positive integer, got {width!r}")
        self._calls, self._width, self._progress = calls, width, progress
        self._started = AsyncExitStack()

    async def run(self, deliver: Callable[[Placed], object]) -> None:
        pending = enumerate(self._calls)

        async def work() -> None:
            for position, call in pending:
                deliver((position, await _result_of(call)))
                advance()

        with _progress_bar(len(self._calls) if self._progress else None) as advance:
            async with anyio.create_task_group() as workers:
                for _ in range(min(self._width, len(self._calls))):
                    workers.start_soon(work)

    async def in_order(self) -> list[Result]:
        results: list[Placed] = []
        await self.run(results.append)
        return [result for _, result in sorted(results, key=lambda placed: placed[0])]

    async def __aenter__(self) -> AsyncIterator[Placed]:
        sender, receiver = anyio.create_memory_object_stream[Placed](math.inf)

        async def produce() -> None:
            with sender:
                await self.run(sender.send_nowait)

        self._started.enter_context(receiver)
        self._started.enter_context(sender)
        tasks = await self._started.enter_async_context(anyio.create_task_group())
        self._started.callback(tasks.cancel_scope.cancel)
        tasks.start_soon(produce)
        return receiver

    async def __aexit__(self, *exc_info: object) -> None:
        await self._started.aclose()  # Not told of the block's error, which it would wrap in a group.


def with_own_seeds(options: Options, count: int) -> list[Options]:
    """The options of several replies to one prompt. With one seed they would all be the same."""
    if type(count) is not int or not 1 <= count <= MAX_REPLIES:
        raise ValueError(f"n must be an integer from 1 to {MAX_REPLIES}, got {count!r}")
    if (seed := options.get("seed")) is None or seed == -1:
        return [options] * count
    return [options, *(options | Options(seed=(seed + number) % 2**63) for number in range(1, count))]


async def _result_of(call: Callable[[], Awaitable[LlmResponse]]) -> Result:
    try:
        return await call()
    except ApolliaError as error:
        return error
    except Exception as error:
        failure = InvalidRequest(str(error)) if isinstance(error, ValueError) else BackendError(repr(error))
        failure.__cause__ = error
        return failure


@contextmanager
def _progress_bar(total: int | None) -> Iterator[Callable[[], object]]:
    if total is None:
        yield lambda: None
        return
    from tqdm.auto import tqdm  # Slow to import.

    with tqdm(total=total, unit="reply") as bar:
        yield bar.update
