"""The files here were written by the first release: see write_version1.py."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from apollia_core.memory import Memory, VectorIndex
from tests.memory.test_files import contents
from tests.memory.words import WordEmbedder

pytestmark = pytest.mark.anyio

# Forks a process for each number, which is killed at that statement of its migration, or is not if it is 0.
OPENERS = """
import asyncio, itertools, os, signal, sqlite3, sys, anyio._backends._asyncio
from apollia_core.memory import Memory

def fatal(*arguments, connect=sqlite3.connect, **options):
    connection, counter = connect(*arguments, **options), itertools.count(1)
    connection.execute("PRAGMA cache_size = 10")  # So that pages reach the log before the commit.
    connection.set_trace_callback(lambda _: next(counter) == last and os.kill(os.getpid(), signal.SIGKILL))
    return connection

sqlite3.connect = fatal
for last in map(int, sys.argv[2:]):
    if os.fork() == 0:
        asyncio.run(Memory(sys.argv[1], namespace="new").record("opened"))
        os._exit(0)
    if last:
        print(os.wait()[1])
for _ in range(sys.argv[2:].count("0")):
    print(os.wait()[1])
"""


@pytest.fixture
def path(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version1.tar.xz"), tmp_path)
    return tmp_path / "agent.db"


async def assert_whole(path):
    for namespace, expected in json.loads(path.with_name("exports.json").read_text()).items():
        async with Memory(path, namespace=namespace) as memory:
            assert await memory.export() | {"exported_at": ""} == expected | {"exported_at": ""}
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_entries_vectors_and_the_saved_index_carry_over(path, monkeypatch):
    added, add = [], VectorIndex.add
    monkeypatch.setattr(VectorIndex, "add", lambda *a, **k: (added.extend(a[1]), add(*a, **k)))
    async with Memory(path, embedder=(embedder := WordEmbedder(dimensions=16))) as memory:
        for mode in ("keyword", "semantic", "hybrid"):
            assert (await memory.search("notes n500", mode=mode))[0]["id"] == "e500"
            assert len(await memory.search("note", mode=mode, where={"n": {"$lt": 9}})) == 8
        assert not any(file.stat().st_mode & 0o077 for file in path.parent.glob("agent.db*"))
    assert embedder.documents[1:] == ["not embedded yet"]  # After the sentence that identifies the model.
    assert len(added) == 1
    await assert_whole(path)


async def test_what_version_1_left_behind_goes_and_no_row_id_is_used_again(path):
    assert b"forgottenword" in contents(path.parent)
    with closing(sqlite3.connect(path)) as connection:
        (last,) = connection.execute("SELECT seq FROM sqlite_sequence").fetchone()
    async with Memory(path) as memory:
        await memory.record("new")
        assert b"forgottenword" not in contents(path.parent)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT max(id) FROM items").fetchone() == (last + 1,)


async def test_an_export_imports(path):
    for data in json.loads(path.with_name("exports.json").read_text()).values():
        async with Memory(":memory:", namespace=data["namespace"]) as memory:
            await memory.import_data(data)
            assert await memory.export() | {"exported_at": ""} == data | {"exported_at": ""}


async def test_a_killed_migration_changes_nothing_and_racing_ones_agree(path):
    kills = [8, 12, 16, 20, 24, 30, 40, 500, 1500, 2500, 4000]
    command = [sys.executable, "-c", OPENERS, path]
    killed = subprocess.run([*command, *map(str, kills)], capture_output=True, text=True)
    assert killed.stdout.split() == ["9"] * len(kills), killed.stderr
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
    raced = subprocess.run([*command, *"0000"], capture_output=True, text=True)
    assert raced.stdout.split() == ["0"] * 4, raced.stderr
    await assert_whole(path)
    async with Memory(path, namespace="new") as memory:
        assert await memory.count() == 4


async def test_a_process_that_still_runs_version_1_cannot_write_unnoticed(path):
    with closing(sqlite3.connect(path)) as old:
        assert old.execute("SELECT count(*) FROM entries").fetchone()[0] > 1000
        await assert_whole(path)
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            old.execute("DELETE FROM entries WHERE expires_at <= 0")  # How each of its writes begins.
