"""A system under test, and how one workload is run on it.

Every system, peers included, is reached through a `Runtime`, so a workload is written once.
"""

from __future__ import annotations

import importlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import anyio
import psutil

from apollia_core.bench.report.results import OURS, Metric, Sample, Settings
from apollia_core.bench.running.process import PEAK_MEMORY, in_fresh_process, peak_memory, resident_memory
from apollia_core.machine import default_threads
from apollia_core.models import resolve
from apollia_core.runtime import Runtime
from apollia_core.types import LlmResponse, Optimisations, Stats

PROMPT_TOKENS = Metric("prompt tokens")
PREFILLED = Metric("of them evaluated")
GENERATED = Metric("tokens generated")
FIRST_TOKEN = Metric("first token", "s", "lower")


@dataclass(frozen=True, slots=True)
class Setup:
    """What all systems are given alike. The two sizes are known once ours has run."""

    model: Path
    threads: int
    in_flight: int = 1
    bare_calls: bool = False
    cache_tokens: int = 0
    request_tokens: int = 0

    @classmethod
    def of(cls, settings: Settings, in_flight: int = 1) -> Setup:
        return cls(resolve(settings.model, progress=True), settings.threads or default_threads(), in_flight)

    def cache_for(self, slots: int) -> int:
        """Our cache size, or more for a peer that needs room for each of its slots."""
        return max(self.cache_tokens, slots * self.request_tokens)


@dataclass(frozen=True, slots=True)
class Session:
    runtime: Runtime
    prefilled: Callable[[], Awaitable[int | None]]  # Prompt tokens evaluated so far, if the system says.


@dataclass(frozen=True, slots=True)
class Running:
    open: Callable[[], Session]  # Called in the client's process, so it must pickle.
    server: int | None = None  # A process id; None if the system runs inside the client.


class System(Protocol):
    @property
    def name(self) -> str: ...

    def start(self, setup: Setup) -> AbstractContextManager[Running]: ...


@dataclass(slots=True)
class Outcome:
    sample: dict[Metric, float] = field(default_factory=dict)
    repeats: list[Sample] = field(default_factory=list)  # Further samples from the same process.
    answers: list[Any] = field(default_factory=list)
    request_tokens: int = 0  # The most that one request may have come to hold.
    abandoned: bool = False
    stats: Stats = field(default_factory=Stats)


Workload: TypeAlias = Callable[[Session], Awaitable[Outcome]]


@dataclass(frozen=True, slots=True)
class Ours:
    name: str = OURS
    optimisations: Optimisations = field(default_factory=Optimisations)
    prefix_cache_dir: Path | None = None

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Running]:
        yield Running(partial(self.open, setup))

    def open(self, setup: Setup) -> Session:
        runtime = Runtime(
            setup.model,
            threads=setup.threads,
            optimisations=self.optimisations,
            prefix_cache_dir=self.prefix_cache_dir,
        )

        async def prefilled() -> int:
            return runtime.stats().prefilled_tokens

        return Session(runtime, prefilled)


async def count_tokens(session: Session, responses: Sequence[LlmResponse]) -> dict[Metric, float]:
    """The work that a system did, from which a reader can tell that all did the same."""
    counts: dict[Metric, float] = {PROMPT_TOKENS: sum(response.usage.prompt_tokens for response in responses)}
    if (prefilled := await session.prefilled()) is not None:
        counts[PREFILLED] = prefilled
    return counts | {GENERATED: sum(response.usage.completion_tokens for response in responses)}


def measure(system: System, setup: Setup, workload: Workload) -> Outcome:
    """Start the system afresh, run the workload on it and stop it."""
    with system.start(setup) as running:
        outcome = in_fresh_process(run_client, running, workload)
        if outcome.abandoned:
            del outcome.sample[PEAK_MEMORY]  # It had not reached its peak.
        elif running.server:
            outcome.sample[PEAK_MEMORY] = server_memory(running.server)
    return outcome


def server_memory(pid: int) -> float:
    server = psutil.Process(pid)
    return sum(peak_memory(process.pid) for process in [server, *server.children(recursive=True)])


def run_client(running: Running, workload: Workload) -> Outcome:
    async def main() -> Outcome:
        importlib.import_module("apollia_core.backends.local")
        interpreter = resident_memory()
        session = running.open()
        async with session.runtime:
            outcome = await workload(session)
            outcome.stats = session.runtime.stats()
            outcome.sample[PEAK_MEMORY] = peak_memory() - interpreter
        return outcome

    try:
        return anyio.run(main)
    except ExceptionGroup as group:  # Concurrent requests fail for one reason.
        raise group.exceptions[0] from None
