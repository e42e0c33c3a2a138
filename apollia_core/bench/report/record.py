"""A run as JSON: the machine, the settings and every value measured."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from apollia_core.bench.report.results import Metric, Report, Result, Settings
from apollia_core.machine import cache_root

FORMAT = 1


def describe_machine() -> dict[str, Any]:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if psutil.LINUX else None
    return {
        "processor": name[1] if name else platform.processor() or platform.machine(),
        "cores": psutil.cpu_count(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": platform.platform(),
        "python": platform.python_version(),
        "llama-cpp-python": importlib.metadata.version("llama-cpp-python"),
    }


def write_json(path: Path, value: Any) -> None:
    """Replace the file in one step, so that an interrupted run leaves it whole."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    partial.replace(path)


def save(path: Path, reports: Sequence[Report]) -> None:
    suites = [
        {
            "suite": report.suite,
            "settings": dataclasses.asdict(report.settings),
            "results": [dataclasses.asdict(result) | {"median": result.median} for result in report.results],
            "skipped": report.skipped,
            "notes": report.notes,
        }
        for report in reports
    ]
    write_json(path, {"format": FORMAT, "machine": describe_machine(), "suites": suites})


def load(path: Path) -> list[Report]:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise ValueError(f"its format is {record['format']}, and this version reads {FORMAT}")
        return [
            Report(
                suite["suite"],
                Settings(**suite["settings"]),
                results=[
                    Result(r["case"], r["system"], Metric(**r["metric"]), r["values"])
                    for r in suite["results"]
                ],
                skipped=suite["skipped"],
                notes=suite["notes"],
            )
            for suite in record["suites"]
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} was not written by --json: {error!r}") from error


def cache_folder() -> Path:
    """Where downloaded data and resumable results are kept."""
    folder = cache_root() / "bench"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
