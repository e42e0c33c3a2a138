"""What each public feature costs through each interface, on small and large inputs.

Rows marked "real model" use --model, or SmolVLM for images. The other chat rows use the vocabulary and
template of --model with one narrow layer, so they time everything except the model's arithmetic.
"""

from __future__ import annotations

import asyncio
import base64
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import click

from apollia_core.bench.report.results import Metric, Report, Sample, Settings
from apollia_core.bench.running.interfaces import CONNECTIONS, INTERFACES, Http, Interface, Messages
from apollia_core.bench.workloads.pictures import VISION_MODEL, circles
from apollia_core.bench.workloads.prose import logbook
from apollia_core.bench.workloads.toolsets import OPERATIONS, SHOP
from apollia_core.bench.workloads.weightless import POSITIONS, weightless
from apollia_core.errors import BackendError
from apollia_core.models import DEFAULT_EMBEDDING_MODEL, resolve
from apollia_core.runtime import Runtime

NEW_PROCESS, COMMAND_LINE = "new process", "command line"
PARTS = (NEW_PROCESS, COMMAND_LINE, *INTERFACES)
OPTIONS = [
    click.Option(["--part"], type=click.Choice(PARTS), multiple=True, help="What to time.  [default: all]")
]

TIME = Metric("time", "ms", "lower")
CPU_TIME = Metric("CPU time", "ms", "lower")

Rows: TypeAlias = Iterator[tuple[str, Sample]]

_CALLS = 50  # of a short feature, whose mean counts
_LINES_PER_TURN = 5
_SCHEMA = {"type": "object", "properties": {"urgent": {"type": "boolean"}}, "required": ["urgent"]}
_FUNCTION = '''
def locate_{0}(order_id: str, depot_{0}: int = 1, detailed: bool = False) -> str:
    """Say where an order of shop {0} is."""
'''
_OPEN_STORE = """
import asyncio, sys
from apollia_core import Runtime
async def main():
    async with Runtime() as runtime:
        assert await runtime.context(memory=sys.argv[1]).memory.search("day 70")
asyncio.run(main())
"""
_FIRST_TOKEN = {
    "async": """
import asyncio, sys
from apollia_core import Runtime
async def main():
    async with Runtime(config=sys.argv[1]) as runtime:
        await runtime.llm.chat("Be brief.", "Hello!", max_tokens=1)
asyncio.run(main())
""",
    "blocking": """
import sys
from apollia_core import Runtime
with Runtime(config=sys.argv[1]) as runtime:
    runtime.blocking.chat("Be brief.", "Hello!", max_tokens=1)
""",
}
_FIRST_VECTOR = "from apollia_core import Runtime; Runtime().blocking.embed('Where is my parcel?')"


@dataclass(frozen=True, slots=True)
class Workload:
    folder: Path
    model: Path
    real: Path  # This and the next three are configuration files.
    attending: Path
    seeing: Path
    recurrent: Path  # For long prompts: attention over them would cost more than all that is ours.
    history_tokens: int
    log: str
    tools: int
    requests: int
    entries: int

    @classmethod
    def build(cls, settings: Settings, folder: Path) -> Workload:
        model = resolve(settings.model)
        resolve(DEFAULT_EMBEDDING_MODEL)

        def config(name: str, path: Path, context_length: int | None = None) -> Path:
            values = {"model": str(path), "threads": settings.threads, "context_length": context_length}
            file = folder / f"{name}.toml"
            file.write_text(
                "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items() if value)
            )
            return file

        scale = 1 if settings.quick else 10
        return cls(
            folder,
            model,
            config("real", model),
            config("attending", weightless(model, "llama")),
            config("seeing", resolve(VISION_MODEL)),
            config("recurrent", weightless(model, "mamba"), POSITIONS),
            history_tokens=10_000 * scale,
            log=logbook(model, 10_000 * scale),
            tools=10 * scale,
            requests=1000 * scale,
            entries=10_000 * scale,
        )


def run(report: Report, part: tuple[str, ...] = ()) -> None:
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload.build(report.settings, Path(folder))
        parts: dict[str, Callable[[], Rows]] = {
            NEW_PROCESS: partial(_programs, workload),
            COMMAND_LINE: partial(_commands, workload),
            **{name: partial(_calls, workload, name) for name in INTERFACES},
        }
        for name in part or PARTS:
            for _ in range(report.settings.repeats):
                for feature, sample in parts[name]():
                    report.add(name, feature, sample)
            if name in INTERFACES:
                report.add(name, f"{workload.requests:,} queued requests", _queue(workload, name))
    report.note("A process is timed until it exits, with its bytecode and the system's file cache warm.")
    report.note(
        f"The queue is timed once. Over HTTP it has {CONNECTIONS} connections, and CPU time is the server's."
    )


def _timed(work: Callable[[], object], cpu_seconds: Callable[[], float], calls: int = 1) -> Sample:
    started, used = time.perf_counter(), cpu_seconds()
    for _ in range(calls):
        work()
    return {
        TIME: (time.perf_counter() - started) * 1e3 / calls,
        CPU_TIME: (cpu_seconds() - used) * 1e3 / calls,
    }


def _children_cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _process(workload: Workload, *arguments: str | Path, stdin: str = "") -> Sample:
    """An installed package has its bytecode, so a run that had to write some is made again."""
    bytecode = Path(sys.pycache_prefix or workload.folder / "bytecode")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}

    def start() -> None:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise BackendError(f"a timed process failed: {done.stderr[-1000:]}")

    known = set(bytecode.rglob("*.pyc"))
    sample = _timed(start, _children_cpu_seconds)
    return sample if set(bytecode.rglob("*.pyc")) <= known else _timed(start, _children_cpu_seconds)


def _programs(workload: Workload) -> Rows:
    program = partial(_process, workload, "-c")
    yield "Python alone", program("pass")
    yield "import apollia_core", program("import apollia_core")
    yield "import Runtime and react", program("from apollia_core import Runtime, react")
    for name, source in _FIRST_TOKEN.items():
        yield f"first token, {name}, real model", program(source, workload.real)
    yield "first embed", program(_FIRST_VECTOR)
    yield f"keyword search of {workload.entries:,} entries", program(_OPEN_STORE, _store(workload))


def _commands(workload: Workload) -> Rows:
    command = partial(_process, workload, "-m", "apollia_core")
    answer = partial(command, "run", "--max-tokens", "1", "--temperature", "0", "--config")
    tools = workload.folder / "tools.py"
    tools.write_text("".join(map(_FUNCTION.format, range(workload.tools))))
    yield "--help", command("--help")
    yield "pull, already cached", command("pull", workload.model)
    yield "list", command("list")
    yield "show", command("show", workload.model)
    yield "first token, real model", answer(workload.real, "Hello!")
    yield "first token", answer(workload.recurrent, "Hello!")
    yield f"{workload.tools} tools", answer(workload.recurrent, "--tools", tools, "Hello!")
    yield f"{workload.history_tokens:,}-token prompt", answer(workload.recurrent, stdin=workload.log)


def _calls(workload: Workload, name: str) -> Rows:
    with INTERFACES[name](workload.attending) as interface:
        yield from _short_prompts(workload, interface)
    with INTERFACES[name](workload.recurrent) as interface:
        yield from _long_prompts(workload, interface)
    with INTERFACES[name](workload.seeing) as interface:
        yield from _pictures(interface)


def _queue(workload: Workload, name: str) -> Sample:
    requests = [_user(f"Where is order {number}?") for number in range(workload.requests)]
    with INTERFACES[name](workload.attending) as interface:
        return _timed(partial(interface.queue, requests, max_tokens=1), interface.cpu_seconds)


def _short_prompts(workload: Workload, interface: Interface) -> Rows:
    def timed(work: Callable[[], object], calls: int = 1) -> Sample:
        return _timed(work, interface.cpu_seconds, calls)

    hello = _user("Hello!")
    short = {
        "one token": partial(interface.complete, hello, max_tokens=1),
        "a small schema": partial(interface.complete, hello, schema=_SCHEMA),
        "one short embed": partial(interface.embed, "Where is my parcel?"),
        "reranking two texts": partial(interface.rerank, "Where is it?", ["In Lyon.", "It rains."]),
        "counting a short prompt": partial(interface.count_tokens, hello),
        "8 replies of one token": partial(interface.sample, hello, 8, max_tokens=1),
        "one of 2 choices": partial(interface.complete, hello, choices=["yes", "no"]),
    }
    for feature, work in short.items():
        work()
        yield feature, timed(work, _CALLS)
    yield "a stream of 1,000 tokens", timed(partial(interface.stream, hello, max_tokens=1000, seed=0))
    with_top = partial(interface.stream, hello, max_tokens=1000, seed=0, logprobs=True, top_logprobs=5)
    yield "the same, with 5 log probabilities each", timed(with_top)
    if isinstance(interface, Http):
        bodies = {"responses": {"input": hello, "max_output_tokens": 1000}}
        bodies["messages"] = {"messages": hello, "max_tokens": 1000}
        for route, body in bodies.items():
            streamed = partial(interface.post, f"/v1/{route}", body | {"stream": True, "seed": 0})
            yield f"a stream of 1,000 tokens, /v1/{route}", timed(streamed)
    labels = [uuid.uuid4().hex[:8] for _ in range(workload.requests // 10)]
    yield f"one of {len(labels):,} new choices", timed(partial(interface.complete, hello, choices=labels))
    yield f"tokenising {workload.history_tokens:,} tokens", timed(partial(interface.tokenize, workload.log))

    specs = [*SHOP.tools, *OPERATIONS.tools] * (workload.tools // 10)
    functions = [
        {
            "name": f"{spec.name}_{n}",
            "description": spec.description,
            "parameters": spec.input_schema | {"title": uuid.uuid4().hex[:6]},  # No cache has seen it.
        }
        for n, spec in enumerate(specs)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    with_tools = partial(interface.complete, hello, tools=tools, max_tokens=1)
    yield f"{len(tools)} tools, first call", timed(with_tools)
    yield f"{len(tools)} tools, later calls", timed(with_tools, _CALLS // 5)


def _long_prompts(workload: Workload, interface: Interface) -> Rows:
    lines = workload.log.splitlines()
    turns = ["\n".join(lines[at : at + _LINES_PER_TURN]) for at in range(0, len(lines), _LINES_PER_TURN)]
    history = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    history = [*history[: len(history) // 2 * 2], *_user("Who was on board?")]
    longer = [*history, {"role": "assistant", "content": "The cook."}, *_user("Who else?")]
    interface.complete(_user("Hello!"), max_tokens=1)
    for turn, messages in (("first call", history), ("next turn", longer)):
        work = partial(interface.complete, messages, max_tokens=1)
        yield f"{workload.history_tokens:,}-token history, {turn}", _timed(work, interface.cpu_seconds)
    work = partial(interface.count_tokens, longer)
    yield f"{workload.history_tokens:,}-token history, counted", _timed(work, interface.cpu_seconds)


def _pictures(interface: Interface) -> Rows:
    url = f"data:image/png;base64,{base64.b64encode(circles(3).png).decode()}"
    for turn, question in (("first question", "How many?"), ("next question", "What colour are they?")):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        work = partial(interface.complete, [{"role": "user", "content": content}], max_tokens=1)
        yield f"an image, {turn}, real model", _timed(work, interface.cpu_seconds)


def _store(workload: Workload) -> Path:
    path, lines = workload.folder / "store.db", workload.log.splitlines()

    async def fill() -> None:
        async with Runtime() as runtime:
            memory = runtime.context(memory=path).memory
            assert memory is not None
            await memory.record(lines[0])
            data = await memory.export()
            (event,) = data["episodic"]
            data["episodic"] = [
                event | {"id": str(n), "content": lines[n % len(lines)]} for n in range(workload.entries)
            ]
            await memory.import_data(data, replace=True)

    if not path.exists():
        asyncio.run(fill())
    return path


def _user(content: str) -> Messages:
    return [{"role": "user", "content": content}]
