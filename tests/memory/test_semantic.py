import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import anyio
import numpy as np
import pytest

from apollia_core import Runtime
from apollia_core.errors import BackendError, BackendNotConfigured
from apollia_core.memory import Memory
from tests.memory.words import WordEmbedder

pytestmark = pytest.mark.anyio
MODES = ("keyword", "semantic", "hybrid")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.db"


async def found(memory, query, mode="semantic", limit=10):
    return [hit["content"] for hit in await memory.search(query, mode=mode, limit=limit)]


async def fill(memory, count, word="note"):
    events = [{"id": f"{word}{i}", "content": f"{word} n{i}"} for i in range(count)]
    await memory.import_data({"format_version": 1, "episodic": events})


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_meaning_is_found_with_the_embedder_that_the_store_recorded(
    path, embedding_model, anyio_backend
):
    async with Runtime(embedding_model=embedding_model, threads=1) as runtime:
        memory = runtime.context(memory=path).memory
        for text in ("The cat sleeps on the sofa", "Invoice ZX-9041 is overdue", "It will rain tomorrow"):
            await memory.record(text)
        assert await found(memory, "napping kitten", "keyword") == []
        assert await found(memory, "napping kitten", limit=1) == ["The cat sleeps on the sofa"]
        assert await found(memory, "ZX-9041", "hybrid", limit=1) == ["Invoice ZX-9041 is overdue"]
    async with Runtime(threads=1) as runtime:
        memory = runtime.context(memory=path).memory
        assert await found(memory, "weather forecast", limit=1) == ["It will rain tomorrow"]


async def test_each_entry_is_embedded_once_and_only_when_needed(path):
    embedder = WordEmbedder()
    async with Memory(path, embedder=embedder) as memory:
        await fill(memory, 600)
        await memory.search("note")
        assert embedder.documents == []
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(found, memory, "note")
    async with Memory(path, embedder=embedder) as memory:
        await memory.record("note late")
        assert await found(memory, "note late", limit=1) == ["note late"]
        assert await found(memory, "note n599", limit=1) == ["note n599"]
    assert sum(text.startswith("note") for text in embedder.documents) == 601


async def test_what_is_gone_never_comes_back(path, monkeypatch):
    async with Memory(path, embedder=WordEmbedder()) as memory, Memory(path) as other:
        await fill(memory, 30, "old")
        await fill(memory, 3, "kept")
        await memory.record("old ticket", expires_in=60)
        await memory.remember("state", "old value")
        assert len(await found(memory, "old", limit=100)) == 35

        for i in range(30):
            await other.forget(f"old{i}")
        await other.remember("state", "new value")
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
        for mode in MODES:
            assert not any("old" in text for text in await found(memory, "old", mode, limit=4))
        assert len(await found(memory, "old", limit=4)) == 4


async def test_namespaces_have_their_own_index(path):
    async with (
        Memory(path, namespace="a", embedder=WordEmbedder()) as first,
        Memory(path, namespace="b", embedder=WordEmbedder()) as second,
    ):
        assert await found(second, "note") == []
        await second.record("note of b")
        await first.record("note of a")
        assert await found(first, "note") == ["note of a"]
        assert await found(second, "note", "hybrid") == ["note of b"]


@pytest.mark.parametrize(
    "other", [WordEmbedder("other"), WordEmbedder(dimensions=32), WordEmbedder(query_prefix="query: ")]
)
async def test_another_embedder_is_refused_until_the_store_is_reembedded(path, other):
    async with Memory(path, embedder=WordEmbedder()) as first, Memory(path, embedder=other) as second:
        await fill(first, 5)
        await found(first, "note")
        with pytest.raises(BackendNotConfigured, match="reembed"):
            await found(second, "note")
        assert len(await found(second, "note", "keyword")) == 5

        await second.reembed()
        assert await found(second, "note n3", limit=1) == ["note n3"]
        with pytest.raises(BackendNotConfigured, match="reembed"):
            await found(first, "note")


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)


@pytest.mark.parametrize(
    "harm",
    [None, flip, lambda file: file.write_bytes(file.read_bytes()[:1000]), lambda file: file.unlink()],
    ids=["intact", "flipped", "truncated", "deleted"],
)
async def test_the_saved_index_is_used_or_rebuilt_from_sqlite(path, harm, caplog):
    async with Memory(path, embedder=WordEmbedder()) as memory:
        await fill(memory, 1100)
        await found(memory, "note")
        await memory.record("replaced", id="note7")
    (saved,) = path.with_name("agent.db-index").iterdir()
    if harm:
        harm(saved)
    embedder = WordEmbedder()
    async with Memory(path, embedder=embedder) as memory:
        assert await found(memory, "note n1050", limit=1) == ["note n1050"]
        assert "note n7" not in await found(memory, "note n7")
    assert not any(text.startswith("note") for text in embedder.documents)
    assert ("rebuilding" in caplog.text) == bool(harm)
    assert (list(saved.parent.iterdir()) == [saved]) == (not harm)


async def test_a_cancelled_search_keeps_its_vectors_and_reports_progress(path):
    embedder, reports = WordEmbedder(), []
    async with Memory(path, embedder=embedder) as memory:
        await fill(memory, 300)
        with anyio.CancelScope() as scope:
            await memory.search("note", mode="semantic", on_progress=lambda *_: scope.cancel())
        assert scope.cancelled_caught
        await memory.catch_up(on_progress=lambda done, total: reports.append((done, total)))
    assert 0 < reports[0][0] <= reports[-1][0] == reports[-1][1] < 300
    assert sum(text.startswith("note") for text in embedder.documents) == 300


@pytest.mark.parametrize("bad", [np.nan, 0])
async def test_what_a_damaged_embedder_returns_is_not_stored(path, bad):
    class Damaged(WordEmbedder):
        async def embed(self, texts, *, kind):
            return await super().embed(texts, kind=kind) * [[bad if "n3" in text else 1] for text in texts]

    async with Memory(path, embedder=Damaged()) as memory:
        await fill(memory, 5)
        with pytest.raises(BackendError, match="damaged"):
            await found(memory, "note")
    async with Memory(path, embedder=WordEmbedder()) as memory:
        assert await found(memory, "note n3", limit=1) == ["note n3"]


@pytest.mark.parametrize("harm", ["vectors SET vector = ? WHERE id = 3", "embedder SET probe = ?"])
async def test_nan_that_was_stored_earlier_is_replaced(path, harm):
    async with Memory(path, embedder=WordEmbedder()) as memory:
        await fill(memory, 5)
        await found(memory, "note")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"UPDATE {harm}", [np.full(64, np.nan, np.float32).tobytes()])
    async with Memory(path, embedder=WordEmbedder()) as memory:
        assert await found(memory, "note n2", limit=1) == ["note n2"]
        assert len(await found(memory, "note")) == 5


async def test_an_index_that_stayed_loaded_notices_a_restored_backup(path):
    async with Memory(path, embedder=WordEmbedder()) as memory:
        await fill(memory, 5)
        await found(memory, "note")
        await memory.forget([])  # Empties the log, so that the one file is the whole store.
        backup = shutil.copy(path, path.with_name("backup"))
        await memory.forget("note2")
        await memory.record("first")
        assert await found(memory, "first", limit=1) == ["first"]
        for file in path.parent.glob("agent.db*"):
            file.unlink()
        shutil.copy(backup, path)
        await memory.record("second")
        await memory.record("third")
        for text in ("second", "note n2"):
            (hit,) = await memory.search(text, mode="semantic", limit=1)
            assert (hit["content"], hit["score"]) == (text, pytest.approx(1, abs=0.01))


async def test_open_contexts_share_one_index(path):
    async with Memory(path, embedder=WordEmbedder()) as second:
        async with Memory(path, embedder=WordEmbedder()) as first:
            await fill(first, 1100)
            await found(first, "note")
            shutil.rmtree(folder := path.with_name("agent.db-index"))
            await second.record("note late")
            assert await found(second, "note late", limit=1) == ["note late"]
        assert await found(second, "note n5", limit=1) == ["note n5"]
    assert not folder.exists()  # A second index would have been built, and saved.


async def test_a_save_clears_away_what_a_killed_one_left(path, monkeypatch):
    for killed in (True, False):
        with monkeypatch.context() as patch:
            if killed:
                patch.setattr(Path, "replace", lambda *_: None)
                patch.setattr(Path, "unlink", lambda *_, **__: None)
            async with Memory(path, embedder=WordEmbedder()) as memory:
                await fill(memory, 1100)
                await found(memory, "note")
        suffixes = [file.suffix for file in path.with_name("agent.db-index").iterdir()]
        assert set(suffixes) == {".partial"} if killed else suffixes == [""]


async def test_a_restored_backup_does_not_use_a_later_index(path):
    async with Memory(path, embedder=WordEmbedder()) as memory:
        await found(memory, "note")
    backup = shutil.copy(path, path.with_name("backup"))
    for word in ("first", "second"):
        shutil.copy(backup, path)
        async with Memory(path, embedder=WordEmbedder()) as memory:
            await fill(memory, 1100, word)
            (hit,) = await memory.search(f"{word} n5", mode="semantic", limit=1)
        assert (hit["content"], hit["score"]) == (f"{word} n5", pytest.approx(1, abs=0.01))
