"""What a streamed reply costs through `LlmProxy`, against each provider's bare SDK.

Another process plays a finished reply on loopback, so all that is measured is the client's own work.
"""

from __future__ import annotations

import json
import multiprocessing
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import anyio

from apollia_core.backends import Anthropic, Backend, Ollama, OpenAI, Vertex
from apollia_core.bench.report.results import OURS, Metric, Report, Sample, Skipped
from apollia_core.errors import BackendNotConfigured
from apollia_core.runtime import Runtime

CPU = Metric("CPU time", "ms/reply", "lower")
LATENCY = Metric("latency", "ms/reply", "lower")
SDK = "bare SDK"

_PIECE = " word"
_MESSAGES: Any = [{"role": "user", "content": "Tell me a story."}]
_KEY = "unused"

Ask: TypeAlias = Callable[[], Awaitable[str]]
Client: TypeAlias = Callable[[str], AbstractAsyncContextManager[Ask]]


def run(report: Report) -> None:
    with player() as address:
        for name, (backend, sdk) in PROVIDERS.items():
            for tokens, replies in ((20, 40), (500, 8)):
                url, count = f"{address}/{tokens}", replies // 4 if report.settings.quick else replies
                clients: dict[str, Client] = {OURS: partial(through_proxy, backend), SDK: sdk}
                systems = {s: partial(anyio.run, _measure, c, url, tokens, count) for s, c in clients.items()}
                report.interleave(f"{name}, {tokens} tokens", systems)


@contextmanager
def player() -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    server = context.Process(target=_serve, args=(sender,), daemon=True)
    server.start()
    sender.close()
    try:
        yield f"http://127.0.0.1:{receiver.recv()}"
    finally:
        server.kill()
        server.join()


async def _measure(client: Client, url: str, tokens: int, replies: int) -> Sample:
    try:
        async with client(url) as ask:
            await ask()  # Connects, and finishes any lazy imports.
            cpu, wall = time.process_time(), time.perf_counter()
            texts = [await ask() for _ in range(replies)]
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    except (ImportError, BackendNotConfigured) as error:
        raise Skipped(str(error)) from error
    if set(texts) != {_PIECE * tokens}:
        raise AssertionError("the text that was read is not the text that was played")
    return {CPU: cpu * 1000 / replies, LATENCY: wall * 1000 / replies}


@asynccontextmanager
async def through_proxy(backend: Callable[..., Backend], url: str) -> AsyncIterator[Ask]:
    async def ask() -> str:
        return "".join([piece async for piece in runtime.llm.stream(_MESSAGES, max_tokens=1000)])

    async with Runtime(backends={"remote": backend(base_url=url, api_key=_KEY)}) as runtime:
        yield ask


@asynccontextmanager
async def _anthropic(url: str) -> AsyncIterator[Ask]:
    from anthropic import AsyncAnthropic

    async def ask() -> str:
        events = await sdk.messages.create(
            model="claude-sonnet-5-6", messages=_MESSAGES, max_tokens=1000, stream=True
        )
        deltas = [event.delta async for event in events if event.type == "content_block_delta"]
        return "".join(delta.text for delta in deltas if delta.type == "text_delta")

    async with AsyncAnthropic(base_url=url, api_key=_KEY) as sdk:
        yield ask


@asynccontextmanager
async def _openai(api: str, url: str) -> AsyncIterator[Ask]:
    from openai import AsyncOpenAI

    async def chat() -> str:
        chunks = await sdk.chat.completions.create(model="gpt-4o", messages=_MESSAGES, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def responses() -> str:
        events = await sdk.responses.create(model="gpt-4o", input=_MESSAGES, stream=True)
        return "".join([event.delta async for event in events if event.type == "response.output_text.delta"])

    async with AsyncOpenAI(base_url=url, api_key=_KEY) as sdk:
        yield chat if api == "chat" else responses


@asynccontextmanager
async def _vertex(url: str) -> AsyncIterator[Ask]:
    from google import genai

    async def ask() -> str:
        chunks = await sdk.models.generate_content_stream(
            model="gemini-3.6-flash",
            contents=_MESSAGES[0]["content"],
            config={"automatic_function_calling": {"disable": True}},
        )
        return "".join([chunk.text or "" async for chunk in chunks])

    async with genai.Client(vertexai=True, api_key=_KEY, http_options={"base_url": url}).aio as sdk:
        yield ask


@asynccontextmanager
async def _ollama(url: str) -> AsyncIterator[Ask]:
    from ollama import AsyncClient

    async def ask() -> str:
        chunks = await sdk.chat("qwen3", _MESSAGES, stream=True)
        return "".join([chunk.message.content or "" async for chunk in chunks])

    async with AsyncClient(url) as sdk:
        yield ask


PROVIDERS: dict[str, tuple[Callable[..., Backend], Client]] = {
    "Anthropic": (partial(Anthropic, "claude-sonnet-5-6"), _anthropic),
    "OpenAI Responses": (partial(OpenAI, "gpt-4o", api="responses"), partial(_openai, "responses")),
    "OpenAI Chat": (partial(OpenAI, "gpt-4o", api="chat"), partial(_openai, "chat")),
    "Vertex": (partial(Vertex, "gemini-3.6-flash"), _vertex),
    "Ollama": (partial(Ollama, "qwen3"), _ollama),
}


def _events(path: str, tokens: int) -> list[dict[str, Any]]:
    """The shortest stream that each format allows, with its usage, so that pricing is measured too."""
    usage = {"input_tokens": 12, "output_tokens": tokens}
    if path.endswith("/messages"):
        delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": _PIECE}}
        return [
            {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *[delta] * tokens,
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        ]
    piece: dict[str, Any]
    last: dict[str, Any]
    if path.endswith("/responses"):
        piece = {"type": "response.output_text.delta", "delta": _PIECE, "item_id": "m", "logprobs": []}
        piece |= {"output_index": 0, "content_index": 0, "sequence_number": 0}
        last = {"type": "response.completed", "response": {"status": "completed", "usage": usage}}
    elif path.endswith("/completions"):
        head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
        piece = {**head, "choices": [{"index": 0, "delta": {"content": _PIECE}}]}
        last = {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        last["usage"] = {"prompt_tokens": 12, "completion_tokens": tokens}
    elif path.endswith("/api/chat"):
        piece = {"message": {"role": "assistant", "content": _PIECE}, "done": False}
        last = {"message": {"role": "assistant"}, "done": True, "prompt_eval_count": 12, "eval_count": tokens}
    else:
        piece = {"candidates": [{"content": {"role": "model", "parts": [{"text": _PIECE}]}}]}
        last = {"candidates": [{"finishReason": "STOP"}]}
        last["usageMetadata"] = {"promptTokenCount": 12, "candidatesTokenCount": tokens}
    return [*[piece] * tokens, last]


class _Player(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        lines = self.path.endswith("/api/chat")
        body = bytearray()
        for event in _events(self.path, int(self.path.split("/")[1])):
            name = f"event: {event['type']}\n" if "type" in event else ""
            frame = (f"{json.dumps(event)}\n" if lines else f"{name}data: {json.dumps(event)}\n\n").encode()
            body += b"%x\r\n%s\r\n" % (len(frame), frame)  # An event per chunk, as the real servers send.
        self.send_response(200)
        self.send_header("content-type", "application/x-ndjson" if lines else "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.wfile.write(body + b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _serve(port: Connection) -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Player) as server:
        port.send(server.server_port)
        server.serve_forever()
