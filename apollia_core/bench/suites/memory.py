"""ctx.memory at 1,000 and 100,000 entries: writing, searching and opening, with the model left out."""

from __future__ import annotations

import sqlite3
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import anyio
import click
import numpy as np

from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.workloads.vectors import Vectors, embedded_glosses, glosses
from apollia_core.memory import Memory

IMPORT = Metric("import", "s", "lower")
INDEX = Metric("first semantic search", "s", "lower")
SEMANTIC = Metric("semantic search", "ms", "lower")
RECALL = Metric("recall@10")
OPEN_SEMANTIC = Metric("open to a semantic result", "ms", "lower")
OPEN_KEYWORD = Metric("open to a keyword result", "ms", "lower")
KEYWORD = Metric("keyword search", "ms", "lower")
HYBRID = Metric("hybrid search", "ms", "lower")
RECORD = Metric("record", "ms", "lower")
SCAN = "numpy scan"

OPTIONS = [click.Option(["--size", "sizes"], default=(), type=int, multiple=True, help="Entries in a store.")]

_QUERIES = 100


class Precomputed:
    """Looks the glosses' vectors up. Any other text gets the first one's."""

    def __init__(self, texts: list[str], vectors: Vectors) -> None:
        self.identity = {"model": "precomputed"}
        self._rows = {text: row for row, text in enumerate(texts)}
        self.vectors = vectors

    async def embed(self, texts: list[str], *, kind: str) -> Vectors:
        return self.vectors[[self._rows.get(text, 0) for text in texts]]


def run(report: Report, sizes: Sequence[int] = ()) -> None:
    report.note("Vectors are computed beforehand, and files are in the system's cache when they are opened.")
    for size in sizes or ((1_000,) if report.settings.quick else (1_000, 100_000)):
        texts = glosses(size + _QUERIES)
        embedder = Precomputed(texts, embedded_glosses(len(texts), report.settings.threads))
        with tempfile.TemporaryDirectory() as folder:
            path, case = Path(folder, "agent.db"), f"{size:,} entries"
            report.add(case, OURS, anyio.run(fill, path, embedder, texts[:size]))
            queries = embedder.vectors[size:]
            nearest = [{texts[row] for row in _nearest(embedder.vectors[:size], query)} for query in queries]
            ours = partial(anyio.run, _measure, path, embedder, texts[size:], nearest)
            report.interleave(case, {OURS: ours, SCAN: partial(_measure_scan, path, queries)})


async def fill(path: Path, embedder: Precomputed, texts: list[str]) -> Sample:
    data = {"format_version": 1, "episodic": [{"content": text} for text in texts]}
    async with Memory(path, embedder=embedder) as memory:
        start = time.perf_counter()
        await memory.import_data(data)
        imported = time.perf_counter()
        await memory.search(texts[0], mode="semantic")
        return {IMPORT: imported - start, INDEX: time.perf_counter() - imported}


async def _measure(path: Path, embedder: Precomputed, queries: list[str], nearest: list[set[str]]) -> Sample:
    async def milliseconds(call: Callable[[str], Awaitable[object]], texts: list[str]) -> float:
        start = time.perf_counter()
        for text in texts:
            await call(text)
        return 1000 * (time.perf_counter() - start) / len(texts)

    words = [" ".join(query.split()[:2]) for query in queries]
    async with Memory(path) as memory:
        open_keyword = await milliseconds(memory.search, [max(queries[0].split(), key=len)])
    async with Memory(path, namespace="writes") as memory:
        record = await milliseconds(memory.record, queries)
        await memory.import_data({"format_version": 1}, replace=True)
    async with Memory(path, embedder=embedder) as memory:
        semantic = partial(memory.search, mode="semantic")
        open_semantic = await milliseconds(semantic, queries[:1])
        found = [{hit["content"] for hit in await semantic(query)} for query in queries]
        return {
            SEMANTIC: await milliseconds(semantic, queries),
            RECALL: sum(len(ours & true) for ours, true in zip(found, nearest, strict=True))
            / (10 * len(found)),
            OPEN_SEMANTIC: open_semantic,
            OPEN_KEYWORD: open_keyword,
            KEYWORD: await milliseconds(memory.search, words),
            HYBRID: await milliseconds(partial(memory.search, mode="hybrid"), queries),
            RECORD: record,
        }


def _measure_scan(path: Path, queries: Vectors) -> Sample:
    start = time.perf_counter()
    opened, *_, end = (time.perf_counter() for _ in scan(path, queries))
    return {SEMANTIC: 1000 * (end - opened) / (len(queries) - 1), OPEN_SEMANTIC: 1000 * (opened - start)}


def scan(path: Path, queries: Vectors) -> Iterator[list[object]]:
    """Read every vector of a store, and yield each query's nearest entries."""
    with closing(sqlite3.connect(path)) as connection:
        ids, blobs = zip(*connection.execute("SELECT id, vector FROM vectors"), strict=True)
        vectors = np.frombuffer(b"".join(blobs), np.float32).reshape(len(ids), -1)
        for query in queries:
            rows = [ids[row] for row in _nearest(vectors, query)]
            marks = ",".join("?" * len(rows))
            yield connection.execute(f"SELECT * FROM entries WHERE id IN ({marks})", rows).fetchall()


def _nearest(vectors: Vectors, query: Vectors) -> list[int]:
    return list(np.argpartition(vectors @ query, -10)[-10:])
