"""Ours through `serve`: the command in a process of its own, and a plain HTTP client."""

from __future__ import annotations

import re
import sys
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from apollia_core.backends import openai_chat
from apollia_core.bench.report.results import OURS
from apollia_core.bench.running.server import HOST, HttpConnection, free_port, serving
from apollia_core.bench.running.systems import Running, Session, Setup
from apollia_core.errors import BackendNotConfigured
from apollia_core.runtime import Runtime
from apollia_core.types import Finished, ReplyEvent, Request, Usage


@dataclass(frozen=True, slots=True)
class Served:
    name: str = f"{OURS}, http"

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Running]:
        with self.serve(setup) as (url, pid):
            yield Running(partial(_open, url), pid)

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[tuple[str, int]]:
        port = free_port()
        url = f"http://{HOST}:{port}"
        options = [f"--model={setup.model}", f"--threads={setup.threads}", f"--port={port}"]
        command = [sys.executable, "-m", "apollia_core", "serve", *options]
        with serving(command, f"{url}/health", {"APOLLIA_API_KEY": ""}) as server:
            yield url, server


def _open(url: str) -> Session:
    client = _Client(url)
    return Session(Runtime(backends={"served": client}), client.prefilled)


class _Client(HttpConnection):
    """A backend that asks for whole replies, as the peers' clients do for calls."""

    context_length = None

    async def generate(self, request: Request) -> AsyncGenerator[ReplyEvent, None]:
        body = openai_chat.body(request, lambda message: {}, reasons=False)
        body["temperature"] = request.sampling.temperature
        [reply] = [reply async for reply in self.post("/v1/chat/completions", body)]
        [choice] = reply["choices"]
        decoder = openai_chat.ChatDecoder(request, cuts_at_stop=False)
        decoder.feed({"choices": [{"delta": choice["message"], "finish_reason": choice["finish_reason"]}]})
        decoder.finish()
        for event in decoder.events:
            yield event
        usage = Usage(reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"])
        yield Finished(decoder.stop_reason or "end_turn", usage)

    async def prefilled(self) -> int:
        metrics = (await self.client.get("/metrics")).text
        [count] = re.findall(r"^apollia_prefilled_tokens_total (\S+)", metrics, re.MULTILINE)
        return int(float(count))

    async def embed(self, texts: Sequence[str]) -> NoReturn:
        raise BackendNotConfigured("the fleet only generates")
