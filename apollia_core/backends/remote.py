"""What the backends that speak HTTP share: options, keys, connections, the read loop, errors and cost."""

from __future__ import annotations

import functools
import json
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from apollia_core.backends import failures
from apollia_core.backends.base import caller
from apollia_core.backends.decoder import Decoder
from apollia_core.backends.images import with_usable_images
from apollia_core.backends.pool import ClientPool
from apollia_core.backends.pricing import ListedPrice, Price, Tokens, priced
from apollia_core.backends.wire import Json, digest
from apollia_core.errors import ApolliaError, BackendError, BackendNotConfigured, ContextOverflow
from apollia_core.schemas.limits import MAX_PROMPT_CHARACTERS
from apollia_core.types import Finished, Message, ReplyEvent, Request, Usage

if TYPE_CHECKING:
    import numpy as np
    from httpx2 import AsyncClient, Response
    from numpy.typing import NDArray

    from apollia_core.backends.options import RemoteOptions

_CONNECT_TIMEOUT_SECS = 10.0
_KEEP_ALIVE_SECS = 30.0
MAX_EVENT_BYTES = 64 * 2**20
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_NO_SWITCH = re.compile(
    r"not support thinking|chat_template_kwargs|reasoning[._]effort|'none' is not supported"
    r"|thinking[._ ]?(type|level|budget)|thinking.{0,40} (disabled|not supported)|disabl\w+ thinking",
    re.IGNORECASE,
)

logger = logging.getLogger(__name__)


class Remote(ABC):
    """A subclass says how to send a request and how to decode the reply."""

    provider: ClassVar[str]  # also the name of the extra, and the prefix of the key's name
    _modules: ClassVar[tuple[str, ...]]
    _default_url: str
    _own_hosts: ClassVar[str] = ""  # a pattern for the provider's hosts besides that of `_default_url`
    _needs_key: ClassVar[bool] = False  # at `_default_url`; a server of the user's own may need none
    _price_table: ClassVar[str]
    _image_types: ClassVar[tuple[str, ...]] = ("image/png", "image/jpeg", "image/gif", "image/webp")
    _is_common_format: ClassVar[bool] = False  # Other hosts serve their own models in it.
    _embedding_batch = 64
    takes_images = True

    def __init__(self, model: str, options: RemoteOptions) -> None:
        if not isinstance(model, str) or not model.strip():
            raise ValueError("model: must be the name of a model")
        self.model = model.strip()
        self.base_url = _checked_url(options.get("base_url") or self._default_url)
        self.max_retries = options.get("max_retries", 2)
        self.embedding_model = options.get("embedding_model") or self._default_embedding_model()
        self._api_key = options.get("api_key")
        self._key_is_named = "api_key_env" in options
        self._key_name = options.get("api_key_env", f"{self.provider.upper()}_API_KEY")
        if not re.fullmatch(r"[A-Za-z_]\w*", self._key_name):
            raise ValueError("api_key_env: must be the name of an environment variable, not the key itself")
        self._context_length = options.get("context_length")
        self._price = options.get("price")
        self._extra_body = options.get("extra_body", {})
        self._timeout = options.get("timeout", 300.0)
        self._refused_thinking: set[bool | None] = set()
        self._import_extra()
        self._pool = ClientPool(functools.partial(self._new_client, options.get("max_connections", 128)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, base_url={self.base_url!r})"

    @abstractmethod
    def _send(
        self, client: AsyncClient, key: str | None, request: Request
    ) -> tuple[AbstractAsyncContextManager[Response], Decoder]:
        """The streamed call, not yet made, and the decoder for its reply."""

    async def _embed(
        self, client: AsyncClient, key: str | None, texts: Sequence[str]
    ) -> tuple[list[list[float]], int]:
        """The vectors of one batch, and the tokens that it used."""
        raise BackendNotConfigured("it has no embedding API; leave out backend= to embed locally")

    async def _count(self, client: AsyncClient, key: str | None, request: Request) -> int:
        raise BackendNotConfigured("its API cannot count tokens")

    def _default_embedding_model(self) -> str:
        return self.model

    def _takes_image_url(self, url: str) -> bool:
        return not url.startswith("gs:")

    async def _payloads(self, response: Response) -> AsyncGenerator[str | bytearray, None]:
        from httpx2 import EventSource

        async for event in EventSource(response, max_event_size=MAX_EVENT_BYTES):
            if event.data and event.data != "[DONE]":
                yield event.data

    @functools.cached_property
    def context_length(self) -> int | None:
        if self._context_length:
            return self._context_length
        entry = ListedPrice(self._price_table, self.model).entry(Tokens())
        return entry.model.context_window if entry else None

    @functools.cached_property
    def price(self) -> Price | ListedPrice | None:
        return self._price or self._listed_price(self.model)

    @functools.cached_property
    def embedding_price(self) -> Price | ListedPrice | None:
        return self.price if self.embedding_model == self.model else self._listed_price(self.embedding_model)

    def _listed_price(self, model: str) -> Price | ListedPrice | None:
        """The price at this host. A gateway that gets the provider's key has the provider's prices."""
        is_gateway = self._key_is_named and self._key_name == f"{self.provider.upper()}_API_KEY"
        prices = [] if self._at_provider else [ListedPrice("", model, self.base_url)]
        if self._at_provider or is_gateway or not self._is_common_format:
            prices.append(ListedPrice(self._price_table, model))
        return next((price for price in prices if price.entry(Tokens())), None)

    async def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        """`thinking` applies where the model can, and only its provider knows: so a refusal is remembered."""
        if request.unchosen:
            spared: dict[str, Any] = dict.fromkeys(request.unchosen)
            request = replace(request, **spared)
        is_wish = request.thinking is not None and not (request.reasoning_effort or request.thinking_budget)
        if is_wish and request.thinking not in self._refused_thinking:
            try:
                async with aclosing(self._generate(request)) as events:
                    async for event in events:
                        is_wish = False
                        yield event
                return
            except BackendError as error:
                if not (is_wish and error.status in (400, 422) and _NO_SWITCH.search(str(error))):
                    raise
                logger.warning("thinking=%s has no effect on %s", request.thinking, error)
                self._refused_thinking.add(request.thinking)
        async with aclosing(
            self._generate(replace(request, thinking=None) if is_wish else request)
        ) as events:
            async for event in events:
                yield event

    async def _generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        key = None
        try:
            _check_length(request.messages)
            key = await self._key()
            call, decoder = self._send(await self._pool.client(), key, await self._with_images(request))
            events = decoder.events
            # The body is read to its end, past the last event: only then can the connection be reused.
            async with call as response, aclosing(self._payloads(response)) as payloads:
                async for payload in payloads:
                    try:
                        decoder.feed(json.loads(payload))
                    except _UNREADABLE as error:
                        raise _unreadable(error) from None
                    for event in events:
                        yield event
                    events.clear()
            if decoder.stop_reason is None:
                raise BackendError("the reply ended before it was complete", retryable=True)
            try:
                decoder.finish()
                events.append(self._finished(decoder))
            except _UNREADABLE as error:
                raise _unreadable(error) from None
            _check_honoured(decoder)
        except Exception as error:
            failure = self._failure(error, key)
        else:
            for event in events:
                yield event
            return
        raise failure  # Out here it has no __context__, whose request would hold the key.

    async def count_tokens(self, request: Request) -> int:
        key = None
        try:
            _check_length(request.messages)
            key = await self._key()
            return await self._count(await self._pool.client(), key, await self._with_images(request))
        except Exception as error:
            failure = self._failure(error, key)
        raise failure

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        import numpy as np

        key = None
        batches = []
        try:
            key = await self._key()
            for start in range(0, len(texts), self._embedding_batch):
                batch = texts[start : start + self._embedding_batch]
                try:
                    vectors, used = await self._embed(await self._pool.client(), key, batch)
                    batches.append(np.array(vectors, dtype=np.float32))
                except _UNREADABLE as error:
                    raise _unreadable(error) from None
                if len(vectors) != len(batch):
                    raise BackendError(f"it returned {len(vectors)} vectors for {len(batch)} texts")
                caller().charge(priced(Usage(used), self.embedding_price))
            return np.concatenate(batches) if batches else np.empty((0, 0), dtype=np.float32)
        except Exception as error:
            failure = self._failure(error, key)
        raise failure

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _with_images(self, request: Request) -> Request:
        messages = await with_usable_images(request.messages, self._image_types, self._takes_image_url)
        return replace(request, messages=messages)

    def _finished(self, decoder: Decoder) -> Finished:
        assert decoder.stop_reason is not None
        usage = Usage()
        if tokens := decoder.tokens:
            cost = self.price.of(tokens) if self.price else None
            usage = Usage(tokens.prompt, tokens.completion, tokens.cache_read, cost)
        state = None
        if decoder.state and decoder.verbatim:
            calls = [(call.id, call.name, call.arguments) for call in decoder.calls]
            state = {"seal": self._seal("".join(decoder.text), calls), **decoder.state}
        stop_reason = decoder.stop_reason
        if stop_reason in ("end_turn", "tool_use"):
            stop_reason = "tool_use" if decoder.calls else "end_turn"
        return Finished(stop_reason, usage, state, decoder.stop_sequence)

    def _own_state(self, message: Message) -> Json:
        """The `provider_state` of a reply, if this model wrote the reply and nobody has edited it."""
        if state := message.get("provider_state"):
            calls = [
                (call["id"], call["function"]["name"], call["function"]["arguments"])
                for call in message.get("tool_calls", ())
            ]
            if state.get("seal") == self._seal(message["content"], calls):
                return dict(state)
        return {}

    def _seal(self, text: str, calls: list[tuple[str, str, Json]]) -> str:
        return digest(self.provider, self.model, text, calls)

    @property
    def _at_provider(self) -> bool:
        """Whether credentials that were meant for the provider may go to `base_url`."""
        url = urlsplit(self.base_url)
        if url[:2] == urlsplit(self._default_url)[:2]:
            return True
        return url.scheme == "https" and re.fullmatch(self._own_hosts, url.hostname or "") is not None

    async def _key(self) -> str | None:
        key = self._api_key or ""
        if not key and (self._key_is_named or self._at_provider):
            name, secret = self._key_name, caller().secret
            # A secret that was given as empty must not be replaced by the environment's key.
            found = (secret(name.lower()), secret(name), os.environ.get(name, ""))
            key = next(value for value in found if value is not None)
        key = key.strip()
        if not key and self._needs_key and self.base_url == self._default_url:
            raise BackendNotConfigured(self._missing_key())
        if not re.fullmatch(r"[!-~]*", key):
            raise BackendNotConfigured("its API key holds a space, a line break or a non-ASCII character")
        return key or None

    def _missing_key(self) -> str:
        name = self._key_name
        if not (self._key_is_named or self._at_provider):
            return f"it has no API key: pass api_key= or api_key_env=. {name} is not sent to this host"
        return f"it has no API key: set {name}, pass api_key=, or declare the secret {name.lower()!r}"

    def _failure(self, error: Exception, key: str | None) -> Exception:
        import httpx2

        failure: Exception
        cause = error if isinstance(error, httpx2.RequestError) else error.__cause__
        if isinstance(error, ApolliaError):
            failure = error
        elif isinstance(response := getattr(error, "response", None), httpx2.Response):
            failure = failures.from_response(response.status_code, response.headers, response.text)
            if response.status_code == 401 and key is None:
                failure = BackendNotConfigured(self._missing_key())
        elif isinstance(cause, httpx2.TimeoutException):
            failure = BackendError(f"{self.base_url} timed out ({type(cause).__name__})", retryable=True)
        elif isinstance(cause, httpx2.RequestError):
            reason = str(cause) or type(cause).__name__
            failure = BackendError(f"the connection to {self.base_url} failed: {reason}", retryable=True)
        else:
            return error
        if isinstance(failure, ContextOverflow) and failure.limit is None:
            failure.limit = self.context_length
        failure.args = (f"{self.provider} model {self.model!r}: {failures.for_display(str(failure), key)}",)
        failure.__context__ = None
        return failure

    def _import_extra(self) -> None:
        try:
            for module in ("httpx2", *self._modules):
                import_module(module)
        except ImportError as error:
            raise BackendNotConfigured(
                f"{type(self).__name__} needs an extra: pip install 'apollia_core[{self.provider}]' ({error})"
            ) from None

    def _new_client(self, size: int) -> AsyncClient:
        import httpx2

        return httpx2.AsyncClient(
            timeout=httpx2.Timeout(
                self._timeout, connect=min(self._timeout, _CONNECT_TIMEOUT_SECS), pool=None
            ),
            limits=httpx2.Limits(
                max_connections=size, max_keepalive_connections=size, keepalive_expiry=_KEEP_ALIVE_SECS
            ),
            # A proxy from the environment would carry a loopback call off the machine.
            trust_env=urlsplit(self.base_url).hostname not in ("localhost", "127.0.0.1", "::1"),
        )


@asynccontextmanager
async def post(client: AsyncClient, url: str, headers: dict[str, str], body: Json) -> AsyncIterator[Response]:
    async with client.stream("POST", url, headers=headers, json=body) as response:
        if not response.is_success:
            await response.aread()
            response.raise_for_status()
        yield response


@asynccontextmanager
async def raw(call: AbstractAsyncContextManager[Any]) -> AsyncIterator[Response]:
    """The HTTP response to an SDK's call. Its typed events would cost more than all the rest of a reply."""
    async with call as response:
        yield response.http_response


def _check_length(messages: Sequence[Message]) -> None:
    """Spare the memory and the upload for a prompt that no provider takes."""
    characters = 0
    for message in messages:
        content = message["content"]
        characters += (
            len(content) if isinstance(content, str) else sum(len(b.get("text", "")) for b in content)
        )
    if characters > MAX_PROMPT_CHARACTERS:
        raise ContextOverflow(
            f"the prompt has {characters:,} characters, and at most {MAX_PROMPT_CHARACTERS:,} are sent",
            characters // 4,
        )


def _check_honoured(decoder: Decoder) -> None:
    """Many servers pass over a field that they do not know."""
    request = decoder.request
    if request.logprobs is not None and decoder.text and not decoder.has_logprobs:
        raise BackendError("it sent no log probabilities")
    if request.pattern and decoder.stop_reason == "end_turn" and not decoder.calls:
        from apollia_core.grammar.patterns import matches

        if not matches(request.pattern, "".join(decoder.text)):
            raise BackendError(f"it did not hold the reply to the {request.pattern.kind}")


async def counted(client: AsyncClient, url: str, headers: dict[str, str], body: Json, field: str) -> int:
    """One count from the reply to a plain request."""
    response = (await client.post(url, headers=headers, json=body)).raise_for_status()
    try:
        return int(response.json()[field])
    except _UNREADABLE as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> BackendError:
    return BackendError(f"its reply is not in the provider's format ({type(error).__name__}: {error})")


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", url.strip()):
        raise ValueError("base_url: must look like http://host:port or https://host/path")
    if parts.username or parts.password or parts.query:
        raise ValueError("base_url: must hold no credentials or query, which would be logged; use api_key")
    return url.strip().rstrip("/")
