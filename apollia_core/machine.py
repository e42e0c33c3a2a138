"""How much of the machine this process may use."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("APOLLIA_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apollia_core"


def processor_name() -> str:
    """Linux names an x86 processor, and numbers an Arm one."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return "; ".join(sorted({line for line in lines if line.startswith(("model", "CPU part"))}))
    return platform.processor()


def _cgroup_files(root: Path, controller: str, name: str) -> Iterator[Path]:
    """A limit may sit on this process's group or on any above it. Version 2 has no controller name."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                for folder in (Path(group), *Path(group).parents):
                    file = root / "sys/fs/cgroup" / controller / folder.relative_to("/") / name
                    if file.exists():
                        yield file


def _cpu_quotas(root: Path) -> Iterator[int]:
    limits = [file.read_text().split() for file in _cgroup_files(root, "", "cpu.max")]
    limits += [
        [file.read_text().strip(), file.with_name("cpu.cfs_period_us").read_text()]
        for file in _cgroup_files(root, "cpu", "cpu.cfs_quota_us")
    ]
    return (int(quota) // int(period) for quota, period in limits if quota.isdigit())


def _physical_cores(root: Path) -> int:
    """Two threads on one core share its vector units, and only slow each other's barriers."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = [root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus]
    return len({file.read_text() if file.exists() else file for file in siblings})


def default_threads(root: Path = Path("/")) -> int:
    return max(1, min([_physical_cores(root), *_cpu_quotas(root)]))


def memory_limit(root: Path = Path("/")) -> int:
    files = [*_cgroup_files(root, "", "memory.max"), *_cgroup_files(root, "memory", "memory.limit_in_bytes")]
    limits = [int(text) for file in files if (text := file.read_text().strip()).isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def release_free_memory() -> None:
    """Have glibc give back the free pages of every thread's arena. Other allocators have no such call."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
