"""Ours against many peers and settings: all run once, and then the best are repeated in turn with ours."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from apollia_core.bench.peers import llama_bench
from apollia_core.bench.peers.example_server import ExampleServer
from apollia_core.bench.peers.llama_class import LlamaClass
from apollia_core.bench.peers.llama_server import LlamaServer
from apollia_core.bench.peers.ollama import Ollama
from apollia_core.bench.peers.versions import describe_version
from apollia_core.bench.report.results import OURS, Metric, Report, Skipped
from apollia_core.bench.running.systems import GENERATED, Ours, Outcome, Setup, System
from apollia_core.errors import BackendError

SAME_ANSWERS = Metric("same as ours")
_MORE_WORK = 1.1


def _program(name: str, variable: str, what: str) -> click.Option:
    path = click.Path(exists=True, dir_okay=False, path_type=Path)
    return click.Option([f"--{name}"], type=path, envvar=variable, show_envvar=True, help=what)


LLAMA_SERVER = _program("llama-server", "LLAMA_SERVER", "The program, if it is not on PATH.")
PEER_OPTIONS = [
    click.Option(
        ["--system", "patterns"],
        multiple=True,
        metavar="PATTERN",
        help="Run only the peers whose name matches, as in 'llama-server -np 2*'. Repeat for several.",
    ),
    click.Option(
        ["--server-flags"],
        multiple=True,
        metavar="FLAGS",
        help="Also run llama-server with these flags. Repeat for several settings.",
    ),
    LLAMA_SERVER,
    _program("ollama", "OLLAMA", "The program, if it is not on PATH."),
    _program("example-server", "LLAMA_EXAMPLE_SERVER", "llama-cpp-python's examples/server/server.py."),
]
SWEEP_OPTIONS = [
    click.Option(
        ["--finalists"],
        type=click.IntRange(0),
        default=1,
        show_default=True,
        help="How many of the best peers in each phase are repeated.",
    ),
    click.Option(
        ["--abandon"], is_flag=True, help="Stop a peer's last phase once another peer has done it faster."
    ),
    click.Option(
        ["--bare-calls"],
        is_flag=True,
        help="Spare every peer the markup around a call: it gets the opening in its prompt.",
    ),
]


@dataclass(frozen=True, slots=True)
class PeerChoice:
    """The values of `PEER_OPTIONS`."""

    patterns: Sequence[str] = ()
    server_flags: Sequence[str] = ()
    llama_server: Path | None = None
    ollama: Path | None = None
    example_server: Path | None = None

    def wants(self, report: Report, name: str) -> bool:
        if self.patterns:
            return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)
        return report.settings.peers

    def select(self, report: Report, sweep: Sequence[str], in_flight: int) -> list[System]:
        """The peers to run. `sweep` holds llama-server's settings."""
        server = self.llama_server or _on_path("llama-server")
        ollama = self.ollama or _on_path("ollama")
        known: list[System] = [
            *(LlamaServer(server, setting) for setting in sweep),
            LlamaClass(),
            LlamaClass(tuned=True),
            ExampleServer(self.example_server, server),
            ExampleServer(self.example_server, server, tuned=True),
            Ollama(ollama),
            Ollama(ollama, parallel=max(in_flight, 2)),
        ]
        peers = [peer for peer in known if self.wants(report, peer.name)]
        peers += [LlamaServer(server, shlex.join(shlex.split(flags))) for flags in self.server_flags]
        names = [llama_bench.NAME, *(peer.name for peer in known)]
        for pattern in self.patterns:
            if not fnmatch.filter(names, pattern):
                report.on_progress(f"'{pattern}' matches none of: {'; '.join(names)}")
        for kind, program in ((LlamaServer, server), (Ollama, ollama)):
            if program and any(isinstance(peer, kind) for peer in peers):
                report.note(describe_version(program))
        return peers


def _on_path(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found) if found else None


def sized_like(ours: Outcome, setup: Setup, report: Report) -> Setup:
    """The setup for peers, given a run of ours."""
    stats = ours.stats
    report.note(f"{setup.model.name}; {setup.threads} threads; cache of {stats.cache_tokens} tokens")
    report.note(f"{OURS}'s kernels: {stats.kernels}")
    room = 256 * math.ceil(ours.request_tokens / 256)
    return dataclasses.replace(setup, cache_tokens=stats.cache_tokens, request_tokens=room)


def attempt(report: Report, name: str, run: Callable[..., Outcome], *arguments: Any) -> Outcome | None:
    """Run a peer. One that is missing or fails is named in the report, and stops no other."""
    try:
        return run(*arguments)
    except (Skipped, BackendError) as reason:
        report.skip(name, str(reason))
        return None


def hold(
    report: Report,
    case: str,
    setup: Setup,
    peers: Sequence[System],
    run: Callable[[System, Setup, float | None], Outcome],
    *,
    phases: Sequence[Metric],
    finalists: int = 1,
    abandon: bool = False,
) -> None:
    """`run` takes a system, its setup, and the seconds after which to give up on the last phase."""
    ours = run(Ours(), setup, None)
    report.add(case, OURS, ours.sample)
    peer_setup = sized_like(ours, setup, report)

    def run_peer(peer: System, limit: float | None) -> None:
        outcome = attempt(report, peer.name, run, peer, peer_setup, limit)
        if outcome is None:
            return
        if outcome.abandoned:
            report.note(
                f"{case}, {peer.name}: {phases[-1].name} abandoned after {limit:.1f} s, a peer's best"
            )
        elif ours.answers:
            outcome.sample[SAME_ANSWERS] = sum(
                a == b for a, b in zip(ours.answers, outcome.answers, strict=True)
            )
        if not outcome.abandoned and outcome.sample[GENERATED] > _MORE_WORK * ours.sample[GENERATED]:
            report.note(f"{case}, {peer.name}: it wrote longer replies than ours, so its times flatter us")
        if outcome.sample:
            report.add(case, peer.name, outcome.sample)

    for peer in peers:
        best = report.best_peer(case, phases[-1])
        run_peer(peer, best.median if best and abandon else None)
    leaders = {result.system for phase in phases for result in report.ranked_peers(case, phase)[:finalists]}
    for _ in range(report.settings.repeats - 1):
        report.add(case, OURS, run(Ours(), setup, None).sample)
        for peer in peers:
            if peer.name in leaders:
                run_peer(peer, None)
