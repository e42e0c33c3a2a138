"""`ctx.llm`: the same calls whatever the backend."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Awaitable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

import anyio

from apollia_core.backends.base import Caller
from apollia_core.backends.pricing import priced
from apollia_core.errors import ApolliaError, BackendError, BackendNotConfigured, InvalidRequest
from apollia_core.llm.budget import BudgetMeter
from apollia_core.llm.estimates import message_tokens, text_tokens, tool_tokens
from apollia_core.llm.request import Call, Options, prepare
from apollia_core.llm.router import LOCAL, LlmRouter, next_event
from apollia_core.llm.stream import LlmStream, Outcome
from apollia_core.llm.tools import tool_specs
from apollia_core.types import (
    Finished,
    LlmResponse,
    MalformedCall,
    ReasoningDelta,
    Request,
    TextDelta,
    ToolCall,
    Usage,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from apollia_core.embedding.embedder import Kind

T = TypeVar("T")
Messages: TypeAlias = Iterable[Mapping[str, Any]]

_ONE_TOKEN = Usage(completion_tokens=1, cost_usd=0.0)  # Its cost comes with the whole reply's.


class LlmProxy:
    """Calls a model through the router, within a budget. Each call to a chat model is one step."""

    def __init__(
        self, router: LlmRouter, budget: BudgetMeter | None = None, caller: Caller | None = None
    ) -> None:
        self._router = router
        self._budget = budget
        self._caller = caller or Caller()

    @property
    def default_backend(self) -> str:
        """The backend of a call that names none; empty if there is none."""
        return self._router.default

    def context_length(self, backend: str | None = None) -> int | None:
        """The most tokens that one request may hold, where that is known."""
        return self._router.context_length(backend)

    async def complete(self, messages: Messages, **options: Unpack[Options]) -> LlmResponse:
        """Return the whole reply to `messages`."""
        return await self._collect(self._prepare(messages, options))

    async def chat(self, system: str, user: str | list[Any], **options: Unpack[Options]) -> LlmResponse:
        """`complete` for a system prompt and one user message."""
        messages: Messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return await self.complete(messages, **options)

    def stream(self, messages: Messages, **options: Unpack[Options]) -> LlmStream:
        """Return the reply piece by piece. The work starts with the first read."""
        return LlmStream(partial(self._run, self._prepare(messages, options)))

    async def complete_many(
        self, message_lists: Iterable[Messages], *, max_concurrency: int = 64, **options: Unpack[Options]
    ) -> list[LlmResponse | ApolliaError]:
        """Complete each list, in order. A call that fails gives its error and stops no other."""
        if not isinstance(max_concurrency, int) or max_concurrency < 1:
            raise ValueError(f"max_concurrency must be a positive integer, got {max_concurrency!r}")
        options["tools"] = tool_specs(options.get("tools") or ())
        calls = [self._prepare(messages, options) for messages in message_lists]
        pending = enumerate(calls)
        results: dict[int, LlmResponse | ApolliaError] = {}

        async def work() -> None:
            for index, call in pending:
                try:
                    results[index] = await self._collect(call)
                except ApolliaError as error:
                    results[index] = error
                except Exception as error:
                    kind = InvalidRequest if isinstance(error, ValueError) else BackendError
                    results[index] = failure = kind(str(error) if kind is InvalidRequest else repr(error))
                    failure.__cause__ = error

        async with anyio.create_task_group() as workers:
            for _ in range(min(max_concurrency, len(calls))):
                workers.start_soon(work)
        return [results[index] for index in range(len(calls))]

    async def embed(self, text: str, *, backend: str | None = None, kind: Kind = "document") -> list[float]:
        """Embed one text: with the local embedding model, unless `backend` names another."""
        vector: list[float] = (await self.embed_many([text], backend=backend, kind=kind))[0].tolist()
        return vector

    async def embed_many(
        self, texts: Iterable[str], *, backend: str | None = None, kind: Kind = "document"
    ) -> NDArray[np.float32]:
        """Embed texts in batches, and return one row for each. Some local models mark a "query" apart."""
        if kind not in ("query", "document"):
            raise ValueError(f"kind must be 'query' or 'document', got {kind!r}")
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise ValueError(f"texts must be a list of str, not {type(texts).__name__}")
        texts = list(texts)
        for text in texts:
            if not isinstance(text, str):
                raise ValueError(f"a text to embed must be a str, not {type(text).__name__}")
        if budget := self._budget:
            budget.check()
        if not budget or backend is None or backend == LOCAL:
            return await self._in_time(self._router.embed(texts, kind, backend, self._caller))
        self._require_prices([backend], "embedding_price")
        charges: list[Usage] = []
        try:
            caller = replace(self._caller, charge=charges.append)
            vectors = await self._in_time(self._router.embed(texts, kind, backend, caller))
            if texts and not charges:
                charges.append(Usage(max(1, sum(map(text_tokens, texts)))))
            return vectors
        finally:
            for usage in charges:
                budget.charge(self._priced(usage, backend, "embedding_price"))

    async def rerank(
        self, query: str, texts: Iterable[str], *, limit: int | None = None
    ) -> list[tuple[int, float]]:
        """Each text's position and its relevance to the query, best first, by the local cross-encoder."""
        from apollia_core.embedding.reranker import best_first

        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise ValueError(f"limit must be a whole number, and not negative; got {limit!r}")
        if self._budget:
            self._budget.check()
        return best_first(await self._in_time(self._router.reranker().score(query, texts)), limit)

    def _prepare(self, messages: Messages, options: Options) -> Call:
        call = prepare(messages, options)
        self._require_prices(self._router.route(call.backend))
        return call

    def _require_prices(self, names: Sequence[str], kind: str = "price") -> None:
        if not self._budget or self._budget.limits.max_cost_usd is None:
            return
        for name in names:
            # A backend with no such member may give a cost with each reply; the meter stops it if not.
            if getattr(self._router.backend(name), kind, True) is None:
                raise BackendNotConfigured(
                    f"max_cost_usd cannot be enforced: backend {name!r} has no known {kind}. "
                    "Build a backend for that model with price="
                )

    def _priced(self, usage: Usage, name: str, kind: str = "price") -> Usage:
        return priced(usage, getattr(self._router.backends[name], kind, None))

    async def _collect(self, call: Call) -> LlmResponse:
        outcome = Outcome()
        async for _ in self._run(call, outcome, text_only=True):
            pass
        assert outcome.response is not None
        return outcome.response

    async def _run(self, call: Call, outcome: Outcome, text_only: bool) -> AsyncGenerator[Any, None]:
        budget = self._budget
        if budget:
            budget.begin_step()
        timed = budget is not None and budget.wall_clock_remaining is not None
        # Usage is known only at the end. Until then each piece counts as one token, so that a token
        # limit can end a long reply.
        metered = budget is not None and budget.limits.max_total_tokens is not None
        advanced = 0
        text: list[str] = []
        reasoning: list[str] = []
        tool_calls: list[ToolCall] = []
        malformed_calls: list[MalformedCall] = []

        started = time.perf_counter()
        start = self._router.start(call.request, self._router.route(call.backend), self._caller)
        backend, event, events = await self._in_time(start)
        try:
            while not isinstance(event, Finished):
                if budget:
                    budget.check()
                    if metered:
                        budget.charge(_ONE_TOKEN)
                        advanced += 1
                if isinstance(event, TextDelta):
                    text.append(event.text)
                    if text_only:
                        yield event.text
                elif isinstance(event, ReasoningDelta):
                    reasoning.append(event.text)
                elif isinstance(event, ToolCall):
                    tool_calls.append(event)
                else:
                    malformed_calls.append(event)
                if not text_only:
                    yield event
                following = next_event(events, self._caller)
                event = await (self._in_time(following) if timed else following)
            event = replace(event, usage=self._priced(event.usage, backend))
        finally:
            if budget:
                if isinstance(event, Finished):
                    used = event.usage
                else:
                    written = "".join([*text, *reasoning, *map(str, tool_calls)])
                    used = self._estimate(call.request, backend, max(advanced, text_tokens(written), 1))
                budget.charge(
                    replace(used, completion_tokens=used.completion_tokens - advanced) if advanced else used
                )
            await events.aclose()

        response = outcome.response = LlmResponse(
            content="".join(text),
            latency_ms=round((time.perf_counter() - started) * 1000),
            usage=event.usage,
            backend=backend,
            stop_reason=event.stop_reason,
            reasoning="".join(reasoning),
            tool_calls=tool_calls,
            malformed_calls=malformed_calls,
            provider_state=event.provider_state,
        )
        if call.schema and not tool_calls and not (malformed_calls and event.stop_reason != "max_tokens"):
            response.parsed = call.schema.parse(response)
        if not text_only:
            yield event

    def _estimate(self, request: Request, name: str, written: int) -> Usage:
        """What a reply that was abandoned or broke off has used. Its provider bills it, but never says."""
        prompt = sum(map(message_tokens, request.messages)) + tool_tokens(request.tools)
        return self._priced(Usage(prompt, written), name)

    async def _in_time(self, work: Awaitable[T]) -> T:
        if not self._budget or (remaining := self._budget.wall_clock_remaining) is None:
            return await work
        with anyio.move_on_after(remaining):
            return await work
        raise self._budget.spent("wall_clock_secs")
