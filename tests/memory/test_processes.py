import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from apollia_core.memory import Memory
from tests.memory.words import WordEmbedder

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")]

# Forks a writer for each line of input, which spares every round the interpreter's start.
WRITERS = """
import asyncio, itertools, os, sys, anyio._backends._asyncio
from apollia_core.memory import Memory, semantic
from tests.memory.words import WordEmbedder

async def write(name):
    memory = Memory(sys.argv[1], embedder=WordEmbedder())
    for number in itertools.count():
        await memory.record(f"{name} n{number}")
        os.write(1, f"{name} n{number}\\n".encode())
        if number % 4 == 3:
            await memory.search("n0", mode="semantic")

for name in sys.stdin:
    if os.fork() == 0:
        os.write(1, f"{os.getpid()}\\n".encode())
        asyncio.run(write(name.strip()))
    os.write(1, f"ended {os.wait()[1]}\\n".encode())
"""

SHARER = """
import asyncio, sys
from apollia_core.memory import Memory

async def main():
    print(flush=True)
    sys.stdin.readline()
    async with Memory(sys.argv[1]) as memory:
        for number in range(50):
            await memory.record(f"{sys.argv[2]} n{number}")
            await memory.remember("last", sys.argv[2])

asyncio.run(main())
"""


@pytest.fixture
def start(tmp_path, pytestconfig):
    def start(script, *arguments):
        command = [sys.executable, "-c", script, tmp_path / "agent.db", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, bufsize=1, **pipes)

    return start


async def test_fifty_kills_lose_no_acknowledged_record(start, tmp_path):
    delays = random.Random(0)
    acknowledged = []
    with start(WRITERS) as writers:
        for number in range(50):
            writers.stdin.write(f"round{number}\n")
            writer = int(writers.stdout.readline())
            try:
                lines = [writers.stdout.readline().strip()]
                time.sleep(delays.uniform(0, 0.04))
            finally:
                os.kill(writer, signal.SIGKILL)
            while not lines[-1].startswith("ended"):
                lines.append(writers.stdout.readline().strip())
            assert lines.pop() == f"ended {signal.SIGKILL.value}"
            acknowledged += lines

    assert len(acknowledged) >= 50
    async with Memory(tmp_path / "agent.db", embedder=WordEmbedder()) as memory:
        assert {event["content"] for event in (await memory.export())["episodic"]} >= set(acknowledged)
        for text in delays.sample(acknowledged, 50):
            for mode in ("keyword", "semantic"):
                assert (await memory.search(text, mode=mode, limit=1))[0]["content"] == text
    with closing(sqlite3.connect(tmp_path / "agent.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_processes_create_and_share_one_store(start, tmp_path):
    async with Memory(tmp_path / "agent.db", embedder=WordEmbedder()) as memory:
        with start(SHARER, "left") as left, start(SHARER, "right") as right:
            for process in (left, right):
                process.stdout.readline()
            for process in (left, right):
                process.stdin.write("\n")
            while left.poll() is None or right.poll() is None:
                await memory.search("left", mode="semantic")
        assert left.returncode == right.returncode == 0
        assert len(await memory.search("left", mode="semantic", limit=200)) == 101
        assert len(await memory.search("n49")) == 2
