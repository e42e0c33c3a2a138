"""llama-bench: bare forward passes, with no sampling, text or client."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path

from apollia_core.bench.peers.versions import compare_with_ours
from apollia_core.bench.report.results import Report, Skipped
from apollia_core.bench.running.systems import Setup

NAME = "llama-bench"


def decode_rate(report: Report, llama_server: Path | None, setup: Setup, tokens: int) -> float:
    """Tokens a second from an empty context: the better of flash attention on and off."""
    program = shutil.which(NAME, path=llama_server.parent if llama_server else None)
    if program is None:
        raise Skipped("not found beside --llama-server or on PATH")
    flags = f"-t {setup.threads} -p 0 -n {tokens} -r 1 -fa on,off -o json".split()
    output = subprocess.run([program, "-m", setup.model, *flags], capture_output=True, text=True)
    if output.returncode:
        raise Skipped(f"it failed: {output.stderr.strip()[-300:]}")
    results = json.loads(output.stdout)
    report.note(compare_with_ours(NAME, results[0]["build_commit"]))
    return float(max(result["avg_ts"] for result in results))
