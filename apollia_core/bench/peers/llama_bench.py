"""llama-bench: bare forward passes, with no sampling, text or client."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from apollia_core.bench.peers.versions import compare_with_ours
from apollia_core.bench.report.results import Report, Skipped
from apollia_core.bench.running.systems import Setup

NAME = "llama-bench"
SWEEP = "-fa on,off --repack 0,1"


def results(report: Report, llama_server: Path | None, setup: Setup, flags: str) -> list[dict[str, Any]]:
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


def decode_rate(report: Report, llama_server: Path | None, setup: Setup, tokens: int) -> float:
    """Tokens a second from an empty context, with the best of its settings."""
    runs = results(report, llama_server, setup, f"-p 0 -n {tokens} {SWEEP}")
    return float(max(run["avg_ts"] for run in runs))


def settings_of(run: dict[str, Any]) -> str:
    """The flags from SWEEP that `run` had."""
    return f"-fa {'on' if run['flash_attn'] else 'off'} --repack {int(run['repack'])}"
