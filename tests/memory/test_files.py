"""What is in the store's files, who can read them, and what happens when they change under it."""

import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from apollia_core.memory import Memory, VectorIndex
from tests.memory.words import WordEmbedder

pytestmark = pytest.mark.anyio


def files(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def contents(folder):
    # In another process: closing a file here would release SQLite's locks on it.
    return subprocess.run(["cat", *files(folder)], capture_output=True, check=True).stdout


async def test_what_is_forgotten_leaves_the_files_of_an_open_store(tmp_path):
    rng, kept = random.Random(0), set()
    async with Memory(tmp_path / "agent.db") as memory:
        for start in range(0, 12_000, 1000):
            numbers = range(start, start + 1000)
            await memory.record_many(
                {
                    "id": f"zq{n}z",
                    "content": f"zq{n}z " + "x" * rng.randrange(20, 400),
                    "task_id": f"zq{n}z",
                    "metadata": {f"zq{n}z": f"zq{n}z"},
                }
                for n in numbers
            )
            kept |= set(numbers)
            gone = rng.sample(sorted(kept), 750)
            kept -= set(gone)
            assert await memory.forget([f"zq{n}z" for n in gone]) == 750
            assert set(map(int, re.findall(rb"zq(\d+)z", contents(tmp_path)))) == kept


async def test_the_space_of_what_is_replaced_is_used_again(tmp_path):
    async with Memory(tmp_path / "agent.db") as memory:
        for number in range(100):
            await memory.remember("draft", f"{number}" + "x" * 50_000)
    assert (tmp_path / "agent.db").stat().st_size < 1_000_000


async def test_a_forgotten_vector_leaves_the_saved_index_which_is_not_rebuilt(tmp_path, monkeypatch):
    path, embedder = tmp_path / "agent.db", WordEmbedder()
    async with Memory(path, embedder=embedder) as memory:
        await memory.record_many({"id": str(n), "content": f"note n{n}"} for n in range(1100))
        await memory.catch_up()
    (vector,) = await embedder.embed(["note n7"])
    assert vector.tobytes() in contents(tmp_path)
    monkeypatch.delattr(VectorIndex, "add")
    async with Memory(path) as memory:
        await memory.forget("7")
        assert vector.tobytes() not in contents(tmp_path)
        assert not files(tmp_path / "agent.db-index")
    (saved,) = files(tmp_path / "agent.db-index")
    assert len(VectorIndex.load(saved)) == 1099


async def test_only_the_owner_can_read_the_files(tmp_path):
    async with Memory(tmp_path / "agent.db", embedder=WordEmbedder()) as memory:
        await memory.record_many(f"note n{n}" for n in range(1100))
        await memory.catch_up()
        modes = [file.stat().st_mode & 0o077 for file in tmp_path.rglob("*")]
    assert modes == [0] * 5  # The database, its two logs, the index and its folder.


@pytest.mark.parametrize("pattern", ["agent.db*", "agent.db", "agent.db-*"])
async def test_a_write_after_the_files_were_deleted_is_not_lost(tmp_path, pattern):
    (folder := tmp_path / "live").mkdir()
    async with Memory(folder / "agent.db") as memory:
        await memory.remember("city", "Paris")
        for file in folder.glob(pattern):
            file.unlink()
        await memory.remember("city", "Lyon")
        subprocess.run(["cp", "-r", folder, tmp_path / "copy"], check=True)
    async with Memory(tmp_path / "copy" / "agent.db") as copy:
        assert await copy.recall("city") == "Lyon"


READER = """
import asyncio, os, sys, anyio._backends._asyncio, numpy.random, numpy.ma
from apollia_core.errors import ApolliaError
from apollia_core.memory import Memory
from tests.memory.words import WordEmbedder

async def read(path):
    async with Memory(path, embedder=WordEmbedder(dimensions=16)) as memory:
        hits = [await memory.search("city Lyon", mode=mode) for mode in ("keyword", "semantic")]
        found = [each[0]["content"] for each in hits]
        try:
            await memory.remember("city", "Paris")
        except ApolliaError as error:
            found.append(str(error).rpartition(" ")[2])
        return found

asyncio.run(read(sys.argv[1]))  # Imports all that is needed, while Python's own files can be read.
if os.getuid() == 0:
    os.setuid(65534)
print(*asyncio.run(read(sys.argv[2])), sep=", ")
"""


@pytest.mark.parametrize("version", [1, 2])
async def test_a_store_in_a_read_only_folder_is_read(version, tmp_path, pytestconfig):
    if version == 1:
        shutil.unpack_archive(Path(__file__).with_name("version1.tar.xz"), tmp_path)
    else:
        async with Memory(tmp_path / "agent.db") as memory:
            await memory.remember("city", "Lyon")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(path := shutil.copy(tmp_path / "agent.db", folder), 0o444)
        os.chmod(folder, 0o555)
        command = [sys.executable, "-c", READER, tmp_path / "agent.db", path]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert done.stdout.strip() == "city Lyon, city Lyon, read-only", done.stderr
        assert os.listdir(folder) == ["agent.db"]
