"""Ours through `serve`: the command in a process of its own, and one of our remote backends as its client."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

from apollia_core.backends import Anthropic, Backend, OpenAI
from apollia_core.bench.report.results import OURS
from apollia_core.bench.running.server import HOST, HttpConnection, free_port, serving
from apollia_core.bench.running.systems import Running, Session, Setup
from apollia_core.runtime import Runtime

WireFormat = Literal["chat", "responses", "messages"]


@dataclass(frozen=True, slots=True)
class Served:
    name: str = f"{OURS}, http"
    wire_format: WireFormat = "chat"

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Running]:
        with self.serve(setup) as (url, pid):
            yield Running(partial(_open, url, self.wire_format), pid)

    @contextmanager
    def serve(self, setup: Setup) -> Iterator[tuple[str, int]]:
        port = free_port()
        url = f"http://{HOST}:{port}"
        options = [f"--model={setup.model}", f"--threads={setup.threads}", f"--port={port}"]
        command = [sys.executable, "-m", "apollia_core", "serve", *options]
        with serving(command, f"{url}/health", {"APOLLIA_API_KEY": ""}) as server:
            yield url, server


def _open(url: str, wire_format: WireFormat) -> Session:
    client: Backend
    if wire_format == "messages":
        client = Anthropic("local", base_url=url, api_key="none")
    else:
        client = OpenAI("local", base_url=f"{url}/v1", api_key="none", api=wire_format)
    runtime = Runtime(backends={"served": client})

    async def prefilled() -> int:
        async with HttpConnection(url).client as http:
            metrics = (await http.get("/metrics")).text
        [count] = re.findall(r"^apollia_prefilled_tokens_total (\S+)", metrics, re.MULTILINE)
        return int(float(count))

    return Session(runtime, prefilled)
