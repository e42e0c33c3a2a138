"""Fresh processes, so that no system inherits another's caches, threads or memory."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil

from apollia_core.bench.report.results import Metric

P = ParamSpec("P")
T = TypeVar("T")

PEAK_MEMORY = Metric("peak memory", "MiB", "lower")


def in_fresh_process(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a module-level function in a new interpreter. Arguments and result must pickle."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def resident_memory() -> float:
    """What this process holds now, in MiB."""
    return float(psutil.Process().memory_info().rss / 2**20)


def peak_memory(pid: int | None = None) -> float:
    """The most that a live process has held, in MiB. Off Linux: what it holds now."""
    process = psutil.Process(pid)
    if not psutil.LINUX:
        return float(process.memory_info().rss / 2**20)
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) / 1024 if match else 0.0  # A process that has just ended has no such line.
