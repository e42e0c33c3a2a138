"""Questions about generated pictures. Both servers get the same files, and the same requests over HTTP."""

from __future__ import annotations

import shlex
import shutil
import time
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import anyio
import click

from apollia_core.backends import OpenAI
from apollia_core.bench import contest
from apollia_core.bench.peers.llama_server import LlamaServer
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.running.served import Served
from apollia_core.bench.running.systems import Setup
from apollia_core.bench.workloads.pictures import VISION_MODEL, Picture, circles, printed, ten_pictures
from apollia_core.llm.proxy import LlmProxy
from apollia_core.models.reference import projector_of
from apollia_core.runtime import Runtime

OPTIONS = [
    click.Option(["--vision-model"], default=VISION_MODEL, show_default=True, help="In place of --model."),
    click.Option(["--agreement"], is_flag=True, help="Also compare the replies about ten pictures."),
    click.Option(["--untimed"], is_flag=True, help="Skip the timed part."),
    contest.LLAMA_SERVER,
]

FIRST = Metric("first answer", "s", "lower")
EIGHT = Metric("eight questions at once", "s", "lower")
RIGHT = Metric("right answers")
ENCODED = Metric("images encoded")
PAUSE = Metric("longest pause of a text stream", "s")

_SWEEP = ("-np 8 -kvu", "-np 1")  # With one slot, each question finds the last one's image in the cache.
_QUESTIONS = [
    f"{question} Answer briefly."
    for question in (
        "How many circles are there?",
        "What colour are the shapes?",
        "What colour is the background?",
        "Is there any text?",
        "Are the shapes in a row?",
        "Is there a square?",
        "Are they the same size?",
        "What could this be a sign for?",
    )
]


def run(report: Report, vision_model: str, agreement: bool, untimed: bool, llama_server: Path | None) -> None:
    setup = Setup.of(replace(report.settings, model=vision_model), len(_QUESTIONS))
    setup = replace(setup, cache_tokens=8192)
    servers: dict[str, Served | LlamaServer] = {OURS: Served()}
    if report.settings.peers and (program := llama_server or shutil.which("llama-server")):
        projector = shlex.quote(str(projector_of(setup.model)))
        for flags in _SWEEP:
            servers[f"llama-server {flags}"] = LlamaServer(Path(program), f"{flags} --mmproj {projector}")
    if not untimed:
        _time(report, setup, servers)
    if agreement:
        _compare_replies(report, setup, servers)


def _time(report: Report, setup: Setup, servers: Mapping[str, Served | LlamaServer]) -> None:
    def timed(server: Served | LlamaServer) -> Sample:
        with server.serve(setup) as (url, _), _client(url) as client:
            return client.blocking.run(_timed(client.llm))

    report.interleave(
        "a picture of five tiles", {name: partial(timed, each) for name, each in servers.items()}
    )
    with Runtime(setup.model, threads=setup.threads) as runtime:
        pause = runtime.blocking.run(_longest_pause(runtime.llm))
        report.add(
            "in this process, eight questions beside a stream",
            OURS,
            {ENCODED: runtime.stats().encoded_images, PAUSE: pause},
        )


def _compare_replies(report: Report, setup: Setup, servers: Mapping[str, Served | LlamaServer]) -> None:
    pictures, ours = ten_pictures(), list[str]()
    for name, server in list(servers.items())[:2]:
        with server.serve(setup) as (url, _), _client(url) as client:
            replies = [client.blocking.run(_ask(client.llm, picture)) for picture in pictures]
        ours = ours or replies
        right = sum(picture.is_answered_by(reply) for picture, reply in zip(pictures, replies, strict=True))
        report.add(
            "ten pictures", name, {RIGHT: right, contest.SAME_ANSWERS: sum(map(str.__eq__, ours, replies))}
        )
        report.note(f"{name} wrote {replies}")


def _client(url: str) -> Runtime:
    return Runtime(backends={"served": OpenAI("local", base_url=f"{url}/v1", api_key="none")})


async def _ask(llm: LlmProxy, picture: Picture, question: str | None = None) -> str:
    return (await llm.complete(picture.messages(question), temperature=0, max_tokens=16)).content.strip()


async def _ask_eight(llm: LlmProxy) -> None:
    async with anyio.create_task_group() as tasks:
        for question in _QUESTIONS:
            tasks.start_soon(_ask, llm, circles(3), question)


async def _timed(llm: LlmProxy) -> Sample:
    # A client imports most of itself on its first request.
    await llm.chat("Be brief.", "Hello.", max_tokens=1)
    start = time.perf_counter()
    await _ask(llm, printed("PARCEL"))
    middle = time.perf_counter()
    await _ask_eight(llm)
    return {FIRST: middle - start, EIGHT: time.perf_counter() - middle}


async def _longest_pause(llm: LlmProxy) -> float:
    times: list[float] = []

    async def listen() -> None:
        async with aclosing(llm.stream_raw("Count:", regex=r"(\d ){4000}").events()) as events:
            async for _ in events:
                times.append(time.perf_counter())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(listen)
        while not times:
            await anyio.sleep(0.01)
        await _ask_eight(llm)
        tasks.cancel_scope.cancel()
    return max(later - earlier for earlier, later in pairwise([*times, time.perf_counter()]))
