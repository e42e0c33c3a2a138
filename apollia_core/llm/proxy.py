"""`ctx.llm`: the same calls whatever the backend."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Awaitable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

import anyio

from apollia_core import tracing
from apollia_core.backends.base import Caller
from apollia_core.backends.pricing import priced
from apollia_core.errors import ApolliaError, BackendNotConfigured, IncompleteOutput
from apollia_core.llm.batches import MAX_CONCURRENCY, Batch, Result, with_own_seeds
from apollia_core.llm.budget import BudgetMeter
from apollia_core.llm.estimates import message_tokens, text_tokens, tool_tokens
from apollia_core.llm.request import Call, Options, prepare, prepare_raw, token_ids
from apollia_core.llm.router import LOCAL, LlmRouter, next_event
from apollia_core.llm.stream import LlmStream, Outcome
from apollia_core.llm.tools import tool_specs
from apollia_core.types import (
    Finished,
    LlmResponse,
    LogprobsDelta,
    MalformedCall,
    PromptPreview,
    ReasoningDelta,
    Request,
    TextDelta,
    TokenLogprob,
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

    def takes_images(self, backend: str | None = None) -> bool:
        """Whether the backend can be sent images. A local model tells once it has loaded."""
        return bool(getattr(self._router.backend(self._router.route(backend)[0]), "takes_images", False))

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

    async def complete_raw(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> LlmResponse:
        """Continue a text, or token ids, with no chat template."""
        return await self._collect(self._routed(prepare_raw(prompt, options)))

    def stream_raw(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> LlmStream:
        """`complete_raw`, piece by piece."""
        return LlmStream(partial(self._run, self._routed(prepare_raw(prompt, options))))

    async def choose(
        self, messages: Messages, choices: Sequence[str], /, **options: Unpack[Options]
    ) -> LlmResponse:
        """The likeliest of `choices` as the reply's content, and each one's share in `probabilities`."""
        if unusable := options.keys() - {"backend", "describe_schema"}:
            raise TypeError(f"choose samples nothing, and takes no {min(unusable)!r}")
        call = self._prepare(messages, options | Options(choices=choices, thinking=False))
        return await self._collect(replace(call, request=replace(call.request, choice_probabilities=True)))

    async def sample(self, messages: Messages, n: int, **options: Unpack[Options]) -> list[LlmResponse]:
        """`n` replies to one prompt, which a local model evaluates once."""
        first = self._prepare(messages, options)
        calls = [self._prepare(first.request.messages, each) for each in with_own_seeds(options, n)]
        responses = []
        for result in await self._batch(calls).in_order():
            if isinstance(result, ApolliaError):
                raise result
            responses.append(result)
        return responses

    async def complete_many(
        self,
        message_lists: Iterable[Messages],
        *,
        max_concurrency: int = MAX_CONCURRENCY,
        progress: bool = False,
        **options: Unpack[Options],
    ) -> list[Result]:
        """Complete each list, in order. A call that fails gives its error and stops no other."""
        batch = self.as_completed(
            message_lists, max_concurrency=max_concurrency, progress=progress, **options
        )
        return await batch.in_order()

    def as_completed(
        self,
        message_lists: Iterable[Messages],
        *,
        max_concurrency: int = MAX_CONCURRENCY,
        progress: bool = False,
        **options: Unpack[Options],
    ) -> Batch:
        """`complete_many` for `async with`, which gives each position and its result as it finishes."""
        options["tools"] = tool_specs(options.get("tools") or ())
        calls = [self._prepare(messages, options) for messages in message_lists]
        return self._batch(calls, max_concurrency, progress)

    async def preview(self, messages: Messages, **options: Unpack[Options]) -> PromptPreview:
        """The exact prompt of this call, which is not run."""
        call = prepare(messages, options)
        preview: PromptPreview = await self._ask(call.backend, "preview", call.request)
        return preview

    async def count_tokens(self, messages: Messages, **options: Unpack[Options]) -> int:
        """The `usage.prompt_tokens` that this call would have."""
        call = prepare(messages, options)
        return int(await self._ask(call.backend, "count_tokens", call.request))

    async def tokenize(
        self, text: str, *, special: bool = False, add_bos: bool = False, backend: str | None = None
    ) -> list[int]:
        """With `special`, a marker such as `<|im_end|>` becomes its own token, and does not stay text."""
        if not isinstance(text, str):
            raise ValueError(f"text must be a str, not {type(text).__name__}")
        return list(await self._ask(backend, "tokenize", text, special, add_bos))

    async def detokenize(self, tokens: Iterable[int], *, backend: str | None = None) -> str:
        return str(await self._ask(backend, "detokenize", token_ids(tokens)))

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
        return self._routed(prepare(messages, options))

    def _routed(self, call: Call) -> Call:
        self._require_prices(self._router.route(call.backend))
        return call

    def _batch(self, calls: list[Call], width: int = MAX_CONCURRENCY, progress: bool = False) -> Batch:
        return Batch([partial(self._collect, call) for call in calls], width, progress)

    async def _ask(self, backend: str | None, method: str, *arguments: object) -> Any:
        return await self._in_time(self._router.ask(backend, method, self._caller, *arguments))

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

    def _run(self, call: Call, outcome: Outcome, text_only: bool) -> AsyncGenerator[Any, None]:
        return (self._traced_reply if tracing.is_on() else self._reply)(call, outcome, text_only)

    async def _traced_reply(self, call: Call, outcome: Outcome, text_only: bool) -> AsyncGenerator[Any, None]:
        operation = "chat" if call.request.raw_prompt is None else "text_completion"
        with tracing.traced(operation, "", self._caller.redact, is_call=True) as span:
            try:
                async with aclosing(self._reply(call, outcome, text_only)) as pieces:
                    async for piece in pieces:
                        yield piece
            finally:
                name = outcome.response.backend if outcome.response else call.backend or self.default_backend
                if span:
                    span.set_request(call.request, self._router.backends.get(name), name)
                if span and outcome.response:
                    span.set_response(outcome.response)

    async def _reply(self, call: Call, outcome: Outcome, text_only: bool) -> AsyncGenerator[Any, None]:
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
        logprobs: list[TokenLogprob] = []

        started = time.perf_counter()
        start = self._router.start(call.request, self._router.route(call.backend), self._caller)
        backend, event, events = await self._in_time(start)
        first_token = time.perf_counter()
        try:
            while not isinstance(event, Finished):
                if budget:
                    budget.check()
                    if metered and not isinstance(event, LogprobsDelta):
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
                elif isinstance(event, MalformedCall):
                    malformed_calls.append(event)
                elif isinstance(event, LogprobsDelta):
                    logprobs += event.tokens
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
            first_token_ms=round((first_token - started) * 1000),
            stop_sequence=event.stop_sequence,
            logprobs=None if call.request.logprobs is None else logprobs,
            probabilities=event.probabilities,
        )
        if (pattern := call.request.pattern) and event.stop_reason not in ("end_turn", "tool_use"):
            message = f"the reply ended ({event.stop_reason}) before it had matched its {pattern.kind}"
            raise IncompleteOutput(message, response)
        if call.schema and not tool_calls and not (malformed_calls and event.stop_reason != "max_tokens"):
            response.parsed = call.schema.parse(response)
        if not text_only:
            yield event

    def _estimate(self, request: Request, name: str, written: int) -> Usage:
        """What a reply that was abandoned or broke off has used. Its provider bills it, but never says."""
        prompt = sum(map(message_tokens, request.messages)) + tool_tokens(request.tools)
        prompt += text_tokens(raw) if isinstance(raw := request.raw_prompt or "", str) else len(raw)
        return self._priced(Usage(prompt, written), name)

    async def _in_time(self, work: Awaitable[T]) -> T:
        if not self._budget or (remaining := self._budget.wall_clock_remaining) is None:
            return await work
        with anyio.move_on_after(remaining):
            return await work
        raise self._budget.spent("wall_clock_secs")
