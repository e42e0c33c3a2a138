"""The latency of a steady stream of short requests, beside each kind of bad neighbour in turn."""

from __future__ import annotations

import itertools
import json
import math
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import anyio
import click

from apollia_core.bench import contest
from apollia_core.bench.peers.llama_server import LlamaServer
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.running.served import Served
from apollia_core.bench.running.server import HOST, HttpConnection
from apollia_core.bench.running.systems import Setup
from apollia_core.bench.workloads.neighbours import BAD_OPTIONS
from apollia_core.bench.workloads.prose import logbook
from apollia_core.errors import ApolliaError
from apollia_core.runtime import Runtime

OPTIONS = [
    click.Option(["--seconds"], type=click.FloatRange(0.1), default=4.0, show_default=True, help="Of each."),
    contest.LLAMA_SERVER,
]

P99 = Metric("99th percentile", "s", "lower")
ADDED = Metric("more than alone", "s")
REQUESTS = Metric("short requests")
HEALTH = Metric("slowest /health", "s")

Ask: TypeAlias = Callable[[str, Mapping[str, Any]], Awaitable[object]]
Work: TypeAlias = Callable[[], Awaitable[object]]

_ALONE, _LONG = "alone", "4 prompts of 1,000 tokens"
_SHORT = {"max_tokens": 4, "temperature": 0}
_PAUSE = 0.05
_numbers = itertools.count()


def run(report: Report, seconds: float, llama_server: Path | None) -> None:
    setup = Setup.of(report.settings, 8)
    text, seconds = logbook(setup.model, 1000), seconds / (8 if report.settings.quick else 1)
    with Runtime(setup.model, threads=setup.threads) as runtime:
        anyio.run(_in_process, report, runtime, text, seconds)
    with Served().serve(setup) as (url, _):
        anyio.run(_over_http, report, f"{OURS}, http", url, text, seconds)
    if report.settings.peers and (program := llama_server or shutil.which("llama-server")):
        peer = LlamaServer(Path(program), "-np 8 -kvu")
        with peer.serve(setup) as (url, _):
            anyio.run(_over_http, report, peer.name, url, text, seconds)


def _neighbours(ask: Ask, text: str) -> dict[str, list[Work]]:
    async def bad(options: Callable[[int], dict[str, Any]]) -> None:
        with suppress(ValueError, ApolliaError), anyio.move_on_after(1):
            await ask("Go.", options(next(_numbers)))

    async def long() -> None:
        await ask(f"{next(_numbers)}. {text}", {"max_tokens": 1})

    cases: dict[str, list[Work]] = {_ALONE: [], _LONG: [long] * 4}
    cases.update((name, [partial(bad, options)]) for name, options in BAD_OPTIONS.items())
    return cases


async def _in_process(report: Report, runtime: Runtime, text: str, seconds: float) -> None:
    async def ask(content: str, options: Mapping[str, Any]) -> object:
        return await runtime.llm.complete([{"role": "user", "content": content}], **options)

    with tempfile.TemporaryDirectory() as folder:
        async with runtime.context(memory=(path := Path(folder, "store.db"))) as ctx:
            assert ctx.memory
            await ctx.memory.record("first")
            with closing(sqlite3.connect(path)) as other_writer:
                other_writer.execute("BEGIN IMMEDIATE")
                locked: dict[str, list[Work]] = {
                    "40 writes to a locked store": [partial(ctx.memory.record, "more")] * 40
                }
                await _compare(report, OURS, ask, _neighbours(ask, text) | locked, seconds)


async def _over_http(report: Report, system: str, url: str, text: str, seconds: float) -> None:
    server = HttpConnection(url)

    async def ask(content: str, options: Mapping[str, Any]) -> object:
        body = {key: value for key, value in options.items() if "schema" not in key}
        if "schema" in options:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": options["schema"]}}
        body["messages"] = [{"role": "user", "content": content}]
        response = await server.client.post("/v1/chat/completions", content=json.dumps(body))
        if response.is_error:
            raise ValueError(response.text)
        return response

    async def idle_connections() -> None:
        async with AsyncExitStack() as stack:
            for _ in range(500):
                await stack.enter_async_context(await anyio.connect_tcp(HOST, int(url.rpartition(":")[2])))
            await anyio.sleep_forever()

    async def health() -> None:
        (await server.client.get("/health")).raise_for_status()

    cases = _neighbours(ask, text)
    cases["500 idle connections"] = [idle_connections]
    if not system.startswith(OURS):
        cases = {name: cases[name] for name in (_ALONE, _LONG)}
    await _compare(report, system, ask, cases, seconds, health)
    await server.aclose()


async def _compare(
    report: Report,
    system: str,
    ask: Ask,
    cases: Mapping[str, list[Work]],
    seconds: float,
    health: Work | None = None,
) -> None:
    async def short() -> None:
        await ask(f"Name a colour, {next(_numbers)}.", _SHORT)

    await short()
    alone = None
    for name, neighbours in cases.items():
        latencies: list[float] = []
        checks: list[float] = []
        async with anyio.create_task_group() as tasks:
            for neighbour in neighbours:
                tasks.start_soon(_repeat, neighbour, [], math.inf)
            if health:
                tasks.start_soon(_repeat, health, checks, math.inf)
            await anyio.sleep(_PAUSE)
            await _repeat(short, latencies, seconds * (3 if name == _LONG else 1))
            tasks.cancel_scope.cancel()
        worst = sorted(latencies)[math.ceil(0.99 * len(latencies)) - 1]
        alone = worst if alone is None else alone
        sample: Sample = {P99: worst, ADDED: worst - alone, REQUESTS: len(latencies)}
        report.add(name, system, {**sample, **({HEALTH: max(checks)} if checks else {})})
        await short()  # Cancelled work leaves before the next neighbour comes.


async def _repeat(work: Work, latencies: list[float], seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        await work()
        latencies.append(time.perf_counter() - start)
        await anyio.sleep(_PAUSE)
