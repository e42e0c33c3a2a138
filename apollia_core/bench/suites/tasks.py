"""Tasks of up to five dependent calls, judged by the final state and the facts in the answer."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import anyio
import click

from apollia_core.bench import contest
from apollia_core.bench.peers.llama_server import LlamaServer
from apollia_core.bench.peers.versions import describe_version
from apollia_core.bench.report.results import OURS, Metric, Report, Sample, Skipped
from apollia_core.bench.running.solving import Agent, React
from apollia_core.bench.running.systems import Setup
from apollia_core.bench.workloads.tasks import HALVES
from apollia_core.bench.workloads.tasks.task import Domain, Task, fault
from apollia_core.errors import ApolliaError
from apollia_core.harness import Advice
from apollia_core.runtime import Runtime

Tasks: TypeAlias = Sequence[tuple[Domain, Task]]

# Each is the default advice with one idea added or taken away, except the last.
VARIANTS = {
    "default": Advice(),
    "guidance": Advice(
        guidance="Never guess an id or a path: look it up with a tool first. Keep calling tools until the "
        "request is done, and report only what their results show."
    ),
    "advice-on-tool-errors": Advice(tool_error=Advice().exception),
    "no-error-advice": Advice(invalid_arguments="", exception=""),
    "traceback": Advice(traceback=True),
    "no-word-on-repeats": Advice(repeated_failure=""),
    "bare": Advice(
        invalid_arguments="",
        exception="",
        timeout="",
        repeated_failure="",
        repeated_result="",
        traceback=True,
    ),
}
SERVER_FLAGS = "-np 1 -fa off -ctk q8_0 ngram-mod:6:3"
_PEER_CONTEXT = 8192

OPTIONS = [
    click.Option(["--half"], type=click.Choice(list(HALVES)), default="tuning", show_default=True),
    click.Option(
        ["--task", "patterns"], multiple=True, metavar="PATTERN", help="Only these, as in 'desk/*'."
    ),
    click.Option(
        ["--variant", "variants"],
        type=click.Choice([*VARIANTS, "none"]),
        multiple=True,
        default=["default"],
        help="The advice that our loop gives. Repeat to compare several; 'none' leaves only the peer.",
    ),
    click.Option(["--advice"], multiple=True, metavar="FIELD=TEXT", help="Reword a field of every variant."),
    click.Option(["--option", "extra"], multiple=True, metavar="NAME=JSON", help="A keyword for our react."),
    click.Option(["--temperature"], type=click.FloatRange(0), default=0.0, show_default=True),
    click.Option(["--thinking"], type=bool, help="For every system.  [default: the model's]"),
    click.Option(
        ["--max-tokens"], type=click.IntRange(1), default=1024, show_default=True, help="Of a reply."
    ),
    click.Option(
        ["--max-seconds"], type=click.FloatRange(0), default=300, show_default=True, help="Of a task."
    ),
    click.Option(
        ["--transcripts"],
        type=click.Path(dir_okay=False, writable=True, path_type=Path),
        help="Append each task's verdict and messages here, as a line of JSON.",
    ),
    *(option for option in contest.PEER_OPTIONS if option.name in ("server_flags", "llama_server")),
]

SOLVED = Metric("tasks solved", better="higher")
SECONDS_EACH = Metric("time for each solved task", "s", "lower")
SECONDS = Metric("time for all tasks", "s")
UNANSWERED = Metric("ended with no answer")


@dataclass(frozen=True, slots=True)
class Attempt:
    task: str
    calls: int  # that the task needs
    fault: str | None
    seconds: float
    answer: str | None
    messages: list[Any]


def run(
    report: Report,
    half: str,
    patterns: Sequence[str],
    variants: Sequence[str],
    advice: Sequence[str],
    extra: Sequence[str],
    max_seconds: float,
    transcripts: Path | None,
    server_flags: Sequence[str],
    llama_server: Path | None,
    **shared: Any,
) -> None:
    tasks = [
        (domain, task)
        for domain, task in HALVES[half][:: 5 if report.settings.quick else 1]
        if any(fnmatch.fnmatchcase(f"{domain.name}/{task.name}", pattern) for pattern in patterns or ["*"])
    ]
    if not tasks:
        raise click.UsageError(f"no task of the {half} half matches {list(patterns)}")
    shared |= {"max_steps": 15, "seed": 0}
    try:
        words: dict[str, Any] = dict(pair.split("=", 1) for pair in advice)
        advices = {name: dataclasses.replace(VARIANTS[name], **words) for name in variants if name != "none"}
        ours = shared | {name: json.loads(value) for name, value in (pair.split("=", 1) for pair in extra)}
    except (ValueError, TypeError) as error:
        raise click.UsageError(f"--advice takes FIELD=TEXT, and --option NAME=JSON: {error}") from None
    setup = Setup.of(report.settings)
    report.note(
        f"Every system has {shared}." + (f" Ours also has {[*advice, *extra]}." if advice or extra else "")
    )

    def measure(system: str, agent: Agent) -> Sample:
        def record(attempt: Attempt) -> None:
            report.on_progress(
                f"{system}, {attempt.task}: {attempt.fault or 'solved'} ({attempt.seconds:.1f} s)"
            )
            if transcripts:
                with transcripts.open("a") as file:
                    print(json.dumps({"system": system, **dataclasses.asdict(attempt)}), file=file)

        return summarise(anyio.run(attempt_all, agent, tasks, max_seconds, record))

    def measure_ours(system: str, options: Mapping[str, Any]) -> Sample:
        profile = "default" if options["advice"] == VARIANTS["bare"] else None
        with Runtime(setup.model, threads=setup.threads, profile=profile) as runtime:
            return measure(system, React(runtime, options))

    def measure_peer(system: str, server: LlamaServer) -> Sample:
        try:
            from apollia_core.bench.peers.pydantic_ai import PydanticAi
        except ImportError:
            raise Skipped("not installed: pip install 'pydantic-ai-slim[openai]'") from None
        with server.serve(dataclasses.replace(setup, request_tokens=_PEER_CONTEXT)) as (url, _):
            return measure(system, PydanticAi(url, shared))

    systems: dict[str, Callable[[], Sample]] = {}
    for name, chosen in advices.items():
        system = OURS if name == "default" else f"{OURS} {name}"
        systems[system] = partial(measure_ours, system, ours | {"advice": chosen})
    if report.settings.peers or server_flags:
        if program := llama_server or shutil.which("llama-server"):
            report.note(describe_version(Path(program)))
        for flags in server_flags or [SERVER_FLAGS]:
            server = LlamaServer(Path(program) if program else None, f"--jinja {flags}")
            system = f"pydantic-ai, {server.name}"
            systems[system] = partial(measure_peer, system, server)
    report.interleave(f"{len(tasks)} tasks of the {half} half", systems)


async def attempt_all(
    agent: Agent, tasks: Tasks, max_seconds: float, record: Callable[[Attempt], object]
) -> list[Attempt]:
    attempts = []
    for domain, group in groupby(tasks, key=lambda pair: pair[0]):
        with tempfile.TemporaryDirectory() as folder:
            world = domain.world(Path(folder))
            async with agent.equipped(domain.system, world.tools()) as solve:
                for _, task in group:
                    world.reset()
                    messages: list[Any] = []
                    answer, failure = None, f"no answer within {max_seconds:g} s"
                    started = time.perf_counter()
                    try:
                        with anyio.move_on_after(max_seconds):
                            answer = await solve(task.request, messages)
                    except ApolliaError as error:
                        failure = f"{type(error).__name__}: {error}"
                    seconds = time.perf_counter() - started
                    verdict = failure if answer is None else fault(task, world, answer)
                    name = f"{domain.name}/{task.name}"
                    attempts.append(Attempt(name, task.calls, verdict, seconds, answer, messages))
                    record(attempts[-1])
    return attempts


def summarise(attempts: Sequence[Attempt]) -> Sample:
    solved = [attempt for attempt in attempts if attempt.fault is None]
    seconds = sum(attempt.seconds for attempt in attempts)
    sample: dict[Metric, float] = {SOLVED: len(solved)}
    for needs, counts in (
        ("no call", [0]),
        ("1 call", [1]),
        ("2 or 3 calls", [2, 3]),
        ("4 or 5 calls", [4, 5]),
    ):
        if total := sum(attempt.calls in counts for attempt in attempts):
            sample[Metric(f"of {total} that need {needs}")] = sum(a.calls in counts for a in solved)
    sample |= {UNANSWERED: sum(attempt.answer is None for attempt in attempts), SECONDS: seconds}
    return sample | ({SECONDS_EACH: seconds / len(solved)} if solved else {})
