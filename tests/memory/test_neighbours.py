"""The store beside other work: threads, event loops, descriptors, and a context for each request."""

import asyncio
import gc
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import psutil
import pytest

from apollia_core import Runtime
from apollia_core.errors import ApolliaError
from apollia_core.memory import Memory, VectorIndex, database
from tests.memory.words import WordEmbedder

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.db"


@pytest.fixture
async def locked(path):
    async with Memory(path, embedder=WordEmbedder()) as memory:
        await memory.remember("city", "Lyon")
        await memory.catch_up()
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield memory


def descriptors(folder):
    return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_writes_that_wait_hold_up_nothing_and_can_be_cancelled(locked, path, anyio_backend):
    threads = threading.active_count()
    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(Memory(path).record, "waiting")
            await anyio.sleep(0.1)
            assert anyio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
            assert threading.active_count() <= threads + 1
            assert await locked.recall("city") == "Lyon"
            assert len(await locked.search("Lyon", mode="hybrid")) == 1
            async with Memory(path.with_name("other.db")) as other:
                await other.record("elsewhere")
            tasks.cancel_scope.cancel()
    assert await locked.count() == 1


async def test_asyncios_own_cancellation_ends_the_wait(locked):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(locked.record("late"), 0.1)
    with anyio.fail_after(20):
        while locked._store.database._writing.locked():
            await anyio.sleep(0.01)


async def test_queued_writes_share_one_time_limit(locked, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.5)
    with anyio.fail_after(8):  # One after another they would take ten seconds.
        errors = await asyncio.gather(*(locked.record("x") for _ in range(20)), return_exceptions=True)
    assert all(isinstance(error, ApolliaError) and "locked" in str(error) for error in errors)


@pytest.mark.parametrize("name", ["agent.db", ":memory:"])
def test_one_memory_serves_several_threads_and_loops(tmp_path, name):
    embedder = WordEmbedder()
    memory = Memory(name if name == ":memory:" else tmp_path / name, embedder=embedder)

    async def work(worker):
        with anyio.fail_after(60):
            for number in range(25):
                id = await memory.record(text := f"note w{worker} n{number}", metadata={"worker": worker})
                for mode in ("semantic", "hybrid", "keyword"):
                    assert (await memory.search(text, mode=mode, limit=1))[0]["content"] == text
                if number % 5 == 0:
                    await memory.forget(id)
            return await memory.count(where={"worker": worker})

    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda n: anyio.run(work, n, backend=("asyncio", "trio")[n % 2]), range(4))
        assert list(counts) == [20] * 4
    assert sum(text.startswith("note") for text in embedder.documents) == 100


async def test_dropped_memories_hold_no_descriptors_and_open_ones_few(tmp_path):
    memories = [Memory(tmp_path / f"{number % 50}.db") for number in range(150)]
    for memory in memories:
        await memory.record("x")
    assert 0 < len(descriptors(tmp_path)) <= 3 * 32
    assert await memories[0].count() == 3
    del memory, memories
    await anyio.sleep(0.1)  # The last call's thread lets go of it.
    gc.collect()
    assert descriptors(tmp_path) == []


async def test_contexts_that_are_never_closed_are_freed(tmp_path):
    async with Runtime() as runtime:
        for number in range(600):
            assert await runtime.context(memory=tmp_path / f"{number % 3}.db").memory.recall("city") is None
            assert number % 50 or len(descriptors(tmp_path)) <= 9
        await anyio.sleep(0.1)
        gc.collect()
        assert descriptors(tmp_path) == []
        assert not runtime._lent


async def test_the_index_and_the_embedders_check_outlive_each_context(path, embedding_model, monkeypatch):
    async with Runtime(embedding_model=embedding_model, threads=1) as runtime:
        async with runtime.context(memory=path) as ctx:
            await ctx.memory.record_many(["The cat sleeps", "It will rain"])
            await ctx.memory.catch_up()
        del ctx
        gc.collect()
        monkeypatch.delattr(VectorIndex, "add")
        batches = runtime.embedder().batches
        for _ in range(5):
            async with runtime.context(memory=path) as ctx:
                assert (await ctx.memory.search("kitten", mode="semantic"))[0]["content"] == "The cat sleeps"
            assert descriptors(path.parent) == []
        assert runtime.embedder().batches == batches + 5


async def test_a_long_text_leaves_the_loop_running(path):
    """By processor time: no one step that holds the GIL is a large share of the work."""
    text, gaps = "Un élève, a parcel " * 500_000, []
    async with Memory(path) as memory, anyio.create_task_group() as tasks:

        async def tick():
            while True:
                before = time.process_time()
                await anyio.sleep(0.001)
                gaps.append(time.process_time() - before)

        tasks.start_soon(tick)
        await memory.remember("long", text)
        tasks.cancel_scope.cancel()
    assert max(gaps) < sum(gaps) / 4
