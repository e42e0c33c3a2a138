"""The same few calls through the async API, the blocking API and HTTP."""

from __future__ import annotations

import asyncio
import json
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import psutil

from apollia_core.bench.running.server import HOST, free_port, serving
from apollia_core.errors import ApolliaError, BackendError
from apollia_core.runtime import Runtime
from apollia_core.types import Message

Messages: TypeAlias = list[Message]

CONNECTIONS = 64


class Interface(Protocol):
    def complete(self, messages: Messages, **options: Any) -> object: ...

    def stream(self, messages: Messages, **options: Any) -> object: ...

    def queue(self, requests: Sequence[Messages], **options: Any) -> object:
        """Send them all at once, and wait for the last."""

    def embed(self, text: str) -> object: ...

    def rerank(self, query: str, texts: list[str]) -> object: ...

    def count_tokens(self, messages: Messages) -> object: ...

    def tokenize(self, text: str) -> object: ...

    def sample(self, messages: Messages, n: int, **options: Any) -> object: ...

    def cpu_seconds(self) -> float:
        """What the process that holds the model has used."""


class Blocking:
    cpu_seconds = staticmethod(time.process_time)

    def __init__(self, runtime: Runtime) -> None:
        self._llm = runtime.blocking

    def complete(self, messages: Messages, **options: Any) -> object:
        return self._llm.complete(messages, **options)

    def stream(self, messages: Messages, **options: Any) -> object:
        return list(self._llm.stream(messages, **options))

    def queue(self, requests: Sequence[Messages], **options: Any) -> object:
        results = self._llm.complete_many(requests, max_concurrency=len(requests), **options)
        for result in results:
            if isinstance(result, ApolliaError):
                raise result
        return results

    def embed(self, text: str) -> object:
        return self._llm.embed(text)

    def rerank(self, query: str, texts: list[str]) -> object:
        return self._llm.rerank(query, texts)

    def count_tokens(self, messages: Messages) -> object:
        return self._llm.count_tokens(messages)

    def tokenize(self, text: str) -> object:
        return self._llm.tokenize(text)

    def sample(self, messages: Messages, n: int, **options: Any) -> object:
        return self._llm.sample(messages, n, **options)


class Async:
    cpu_seconds = staticmethod(time.process_time)

    def __init__(self, runtime: Runtime, loop: asyncio.AbstractEventLoop) -> None:
        self._llm = runtime.llm
        self._run = loop.run_until_complete

    def complete(self, messages: Messages, **options: Any) -> object:
        return self._run(self._llm.complete(messages, **options))

    def stream(self, messages: Messages, **options: Any) -> object:
        async def read() -> list[str]:
            return [piece async for piece in self._llm.stream(messages, **options)]

        return self._run(read())

    def queue(self, requests: Sequence[Messages], **options: Any) -> object:
        async def gather() -> object:
            return await asyncio.gather(*(self._llm.complete(messages, **options) for messages in requests))

        return self._run(gather())

    def embed(self, text: str) -> object:
        return self._run(self._llm.embed(text))

    def rerank(self, query: str, texts: list[str]) -> object:
        return self._run(self._llm.rerank(query, texts))

    def count_tokens(self, messages: Messages) -> object:
        return self._run(self._llm.count_tokens(messages))

    def tokenize(self, text: str) -> object:
        return self._run(self._llm.tokenize(text))

    def sample(self, messages: Messages, n: int, **options: Any) -> object:
        return self._run(self._llm.sample(messages, n, **options))


class Http:
    """The standard library's client, which costs little beside the server. Each thread keeps a connection."""

    def __init__(self, port: int, process_id: int, connections: ExitStack) -> None:
        self._port = port
        self._server = psutil.Process(process_id)
        self._connections = connections
        self._own = threading.local()

    def complete(self, messages: Messages, **options: Any) -> object:
        return self._chat(messages, **options)

    def stream(self, messages: Messages, **options: Any) -> object:
        return self._chat(messages, stream=True, **options)

    def queue(self, requests: Sequence[Messages], **options: Any) -> object:
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            return list(threads.map(lambda messages: self._chat(messages, **options), requests))

    def embed(self, text: str) -> object:
        return self.post("/v1/embeddings", {"input": text})

    def rerank(self, query: str, texts: list[str]) -> object:
        return self.post("/v1/rerank", {"query": query, "documents": texts})

    def count_tokens(self, messages: Messages) -> object:
        return self.post("/v1/messages/count_tokens", {"messages": messages})

    def tokenize(self, text: str) -> object:
        return self.post("/tokenize", {"content": text})

    def sample(self, messages: Messages, n: int, **options: Any) -> object:
        return self._chat(messages, n=n, **options)

    def cpu_seconds(self) -> float:
        used = self._server.cpu_times()
        return float(used.user + used.system)

    def _chat(self, messages: Messages, schema: object = None, **options: Any) -> bytes:
        if choices := options.pop("choices", None):
            options["structured_outputs"] = {"choice": choices}
        if schema:
            options["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        return self.post("/v1/chat/completions", {"messages": messages, **options})

    def post(self, path: str, body: dict[str, Any]) -> bytes:
        if not hasattr(self._own, "connection"):
            self._own.connection = self._connections.enter_context(closing(HTTPConnection(HOST, self._port)))
        connection: HTTPConnection = self._own.connection
        connection.request("POST", path, json.dumps(body).encode(), {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise BackendError(f"HTTP {response.status}: {response.read(300)!r}")
        return response.read()


@contextmanager
def _async(config: Path) -> Iterator[Interface]:
    with Runtime(config=config) as runtime, asyncio.Runner() as runner:
        yield Async(runtime, runner.get_loop())


@contextmanager
def _blocking(config: Path) -> Iterator[Interface]:
    with Runtime(config=config) as runtime:
        yield Blocking(runtime)


@contextmanager
def _http(config: Path) -> Iterator[Interface]:
    port = free_port()
    command = [sys.executable, "-m", "apollia_core", "serve", "--config", str(config), "--port", str(port)]
    with serving(command, f"http://{HOST}:{port}/v1/models") as process_id, ExitStack() as connections:
        yield Http(port, process_id, connections)


# Each opens the runtime that a TOML file describes.
INTERFACES = {"async": _async, "blocking": _blocking, "HTTP": _http}
