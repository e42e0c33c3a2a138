"""llama-bench: bare forward passes, with no sampling, text or client."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from apollia_core.bench.peers.versions import compare_with_ours
from apollia_core.bench.report.results import Report, Skipped
from apollia_core.bench.running.systems import Setup

NAME = "llama-bench"
SWEEP = ("-fa on,off --repack 0,1",)
# An 8-bit cache pays only at depth, and 8-bit values need flash attention.
DEEP_SWEEP = (*SWEEP, "-fa off -ctk q8_0 --repack 0,1", "-fa on -ctk q8_0 -ctv q8_0 --repack 0,1")


def _runs(report: Report, llama_server: Path | None, setup: Setup, flags: str) -> list[dict[str, Any]]:
    """One run of each combination of `flags`."""
    program = shutil.which(NAME, path=llama_server.parent if llama_server else None)
    if program is None:
        raise Skipped("not found beside --llama-server or on PATH")
    options = f"-t {setup.threads} -r 1 -o json {flags}".split()
    output = subprocess.run([program, "-m", setup.model, *options], capture_output=True, text=True)
    if output.returncode:
        raise Skipped(f"it failed: {output.stderr.strip()[-300:]}")
    runs: list[dict[str, Any]] = json.loads(output.stdout)
    report.note(compare_with_ours(NAME, runs[0]["build_commit"]))
    return runs


def best_run(
    report: Report, llama_server: Path | None, setup: Setup, work: str, sweep: Sequence[str]
) -> dict[str, Any]:
    runs = [run for settings in sweep for run in _runs(report, llama_server, setup, f"{work} {settings}")]
    return max(runs, key=lambda run: run["avg_ts"])


def decode_rate(report: Report, llama_server: Path | None, setup: Setup, tokens: int) -> float:
    """Tokens a second from an empty context, with the best of its settings."""
    return float(best_run(report, llama_server, setup, f"-p 0 -n {tokens}", SWEEP)["avg_ts"])


def settings_of(run: dict[str, Any]) -> str:
    """The flags from a sweep that `run` had."""
    cache = f"-ctk {run['type_k']} -ctv {run['type_v']}"
    return f"-fa {'on' if run['flash_attn'] else 'off'} {cache} --repack {int(run['repack'])}"
