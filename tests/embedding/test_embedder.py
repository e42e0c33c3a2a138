import gc
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import gguf
import numpy as np
import pytest

from apollia_core.embedding import model as embedding_model_module
from apollia_core.embedding.embedder import Embedder
from apollia_core.errors import ApolliaError, BackendError, ModelLoadError

pytestmark = pytest.mark.anyio

WINDOW = 256 - 2  # all-MiniLM's, less its opening and closing tokens.
TEXTS = ["The cat sleeps.", "Où est mon colis ?", "北京是首都", "", "A kitten naps.", "[SEP] \0 \ud800"]


@pytest.fixture(scope="module")
def compute_lock():
    return threading.Lock()


@pytest.fixture(scope="module")
def embedder(embedding_model, compute_lock):
    embedder = Embedder(embedding_model, threads=1, compute_lock=compute_lock)
    yield embedder
    embedder.close()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_batch_gives_what_each_text_gives_alone(embedder, anyio_backend):
    together = await embedder.embed(TEXTS)
    assert (together.shape, together.dtype) == ((len(TEXTS), 384), np.float32)
    assert np.allclose(np.linalg.norm(together, axis=1), 1, atol=1e-5)
    for text, vector in zip(TEXTS, together, strict=True):
        assert (await embedder.embed([text]))[0] @ vector > 0.9999
    assert together[0] @ together[4] > 0.5 > together[0] @ together[1]
    assert (await embedder.embed([])).shape == (0, 384)


async def test_long_text_is_the_weighted_mean_of_its_windows(embedder):
    head, tail = "cat " * WINDOW, "bank " * 100
    whole, *windows = await embedder.embed([head + tail, head, tail])
    mean = np.average(windows, axis=0, weights=(WINDOW, 100))
    assert whole @ mean / np.linalg.norm(mean) > 0.9999
    assert (await embedder.embed_counted([head + tail, "cat"]))[1] == 256 + 102 + 3


async def test_text_is_tokenised_in_passages_without_changing_it(embedder, monkeypatch):
    text = "The parcel left Orléans on Tuesday. " * 40
    (expected,) = await embedder.embed([text])
    monkeypatch.setattr(embedding_model_module, "_PASSAGE_CHARACTERS", 50)
    assert np.allclose(await embedder.embed([text]), expected, atol=1e-6)


async def test_prefixes_follow_the_family(embedder, embedding_model, tmp_path):
    (path := tmp_path / "e5-small.gguf").symlink_to(embedding_model)
    prefixed = Embedder(path, threads=1)
    query, passage = await embedder.embed(["query: cats", "passage: cats"])
    assert (await prefixed.embed(["cats"], kind="query"))[0] @ query > 0.9999
    assert (await prefixed.embed(["cats"]))[0] @ passage > 0.9999
    assert prefixed.identity == {
        "model": str(path),
        "pooling": "mean",
        "query_prefix": "query: ",
        "document_prefix": "passage: ",
    }
    prefixed.close()


async def test_concurrent_calls_share_batches_and_wait_for_the_compute_lock(embedder, compute_lock):
    texts = [f"note {number}" for number in range(32)]
    expected = await embedder.embed(texts)
    results = {}

    async def call(row):
        (results[row],) = await embedder.embed([texts[row]])

    before = embedder.batches
    async with anyio.create_task_group() as tasks:
        with compute_lock:
            for row in range(32):
                tasks.start_soon(call, row)
            await anyio.sleep(0.1)
            assert not results
    assert embedder.batches - before <= 2
    assert all(results[row] @ expected[row] > 0.9999 for row in range(32))


def test_callers_on_several_threads_and_loops(embedder):
    def call(row):
        return anyio.run(embedder.embed, [TEXTS[row]], backend=("asyncio", "trio")[row % 2])[0]

    with ThreadPoolExecutor(4) as pool:
        vectors = np.array(list(pool.map(call, range(len(TEXTS)))))
    assert np.allclose(vectors, anyio.run(embedder.embed, TEXTS), atol=1e-3)


async def test_a_large_call_stalls_no_other_and_stops_when_cancelled(embedder):
    before = embedder.batches
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(embedder.embed, ["word " * 100] * 10_000)
        await anyio.wait_all_tasks_blocked()
        await embedder.embed(["quick"])
        tasks.cancel_scope.cancel()
    await embedder.embed(["after"])
    settled = embedder.batches
    await anyio.sleep(0.2)
    assert embedder.batches == settled < before + 100


async def test_closing_fails_the_calls_under_way(embedding_model):
    embedder = Embedder(embedding_model, threads=1)
    await embedder.embed(["loaded"])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, embedder.close)
        with pytest.raises(ApolliaError, match="closed"):
            await embedder.embed(["word " * 100] * 10_000)
    with pytest.raises(ApolliaError, match="closed"):
        await embedder.embed(["late"])


async def test_a_load_that_failed_is_tried_again(embedding_model, tmp_path):
    embedder = Embedder(path := tmp_path / "model.gguf", threads=1)
    with embedding_model.open("rb") as file:
        path.write_bytes(file.read(1_000_000))
    with pytest.raises(ModelLoadError, match="cannot load"):
        await embedder.embed(["x"])
    path.unlink()
    path.symlink_to(embedding_model)
    assert (await embedder.embed(["x"])).shape == (1, 384)
    embedder.close()


async def test_a_model_that_returns_nan_is_an_error(embedding_model, tmp_path):
    reader = gguf.GGUFReader(path := shutil.copy(embedding_model, tmp_path), "r+")
    next(tensor for tensor in reader.tensors if tensor.name == "token_embd_norm.bias").data[0] = np.nan
    reader.data.flush()
    embedder = Embedder(path, threads=1)
    with pytest.raises(BackendError, match="damaged"):
        await embedder.embed(["x"])
    embedder.close()


async def test_a_dropped_embedder_frees_its_model_and_thread(embedding_model):
    embedder = Embedder(embedding_model, threads=1)
    await embedder.embed(["x"])
    thread, model = embedder._worker._thread, weakref.ref(embedder._worker.lifetime.loaded)
    del embedder
    with anyio.fail_after(60):
        while model() or thread.is_alive():
            await anyio.sleep(0.05)
            gc.collect()


async def test_a_chat_model_is_refused(chat_model):
    embedder = Embedder(chat_model, threads=1)
    with pytest.raises(ModelLoadError, match="not an embedding model"):
        await embedder.embed(["x"])
    embedder.close()


async def test_bad_arguments(embedder):
    for texts, kind in (("one text", "query"), (["fine", None], "query"), (["fine"], "title")):
        with pytest.raises(ValueError, match="got"):
            await embedder.embed(texts, kind=kind)


async def test_use_in_a_forked_child_is_refused(embedder, monkeypatch):
    await embedder.embed(["parent"])
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(BackendError, match="fork"):
        await embedder.embed(["child"])
