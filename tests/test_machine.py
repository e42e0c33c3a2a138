import os

import pytest

from apollia_core.machine import default_threads, memory_limit


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")


V1 = {"proc/self/cgroup": "4:cpu,cpuacct:/", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}
V2 = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}
SIBLINGS = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": str(n // 2) for n in range(8)}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (V2, 8),
        ({**V2, "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({**V2, "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({**V1, "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 8),
        ({**V1, "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000"}, 2),
        (SIBLINGS, 4),
    ],
)
def test_threads_keep_to_affinity_and_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    write(tmp_path, files)
    assert default_threads(tmp_path) == threads


def test_memory_keeps_to_the_cgroup(tmp_path):
    write(tmp_path, {**V2, "sys/fs/cgroup/a/memory.max": "1000", "sys/fs/cgroup/a/b/memory.max": "max"})
    assert memory_limit(tmp_path) == 1000
