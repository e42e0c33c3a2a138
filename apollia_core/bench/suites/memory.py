"""ctx.memory at 1,000 and 100,000 entries: writing, searching and opening, with the model left out."""

from __future__ import annotations

import sqlite3
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import click
import numpy as np

from apollia_core.bench.peers.stores import Chroma
from apollia_core.bench.report.results import OURS, Metric, Report, Sample, Skipped
from apollia_core.bench.workloads.vectors import K, Precomputed, Vectors, embedded_glosses, glosses, synthetic
from apollia_core.memory import Memory

WRITE = Metric("writing", "s", "lower")
SEARCH = Metric("search", "ms", "lower")
RECALL = Metric("recall@10")
OPEN_SEMANTIC = Metric("open to a semantic result", "ms", "lower")
OPEN_KEYWORD = Metric("open to a keyword result", "ms", "lower")
KEYWORD = Metric("keyword search", "ms", "lower")
COMMON = Metric("keyword search, common words", "ms", "lower")
HYBRID = Metric("hybrid search", "ms", "lower")
RECORD = Metric("record", "ms", "lower")
SCAN, CHROMA = "numpy scan", "Chroma"
UNFILTERED = "semantic search"

OPTIONS = [
    click.Option(["--size", "sizes"], default=(), type=int, multiple=True, help="Entries in a store."),
    click.Option(
        ["--vectors"],
        type=click.Choice(["minilm", "granite", "synthetic"]),
        default="minilm",
        help="Real ones of 384 dimensions (the default) or of 768, or synthetic ones of 768.",
    ),
]

_QUERIES = 100
_FILTERED_QUERIES = 30
_COMMON_WORDS = "a person who is used in or of the state that has to do with an act"


class _Query(NamedTuple):
    text: str
    vector: Vectors
    where: dict[str, int] | None
    nearest: set[int]


def run(report: Report, sizes: Sequence[int] = (), vectors: str = "minilm") -> None:
    report.note(f"The {vectors} vectors are computed beforehand, and files are in the system's cache.")
    for size in sizes or ((1_000,) if report.settings.quick else (1_000, 100_000)):
        texts = glosses(size + _QUERIES)
        is_real = vectors != "synthetic"
        matrix = (
            embedded_glosses(len(texts), report.settings.threads, vectors)
            if is_real
            else synthetic(len(texts), 768)
        )
        with tempfile.TemporaryDirectory() as folder:
            _compare(report, Path(folder), texts[:size], texts[size:], Precomputed(texts, matrix))


def _compare(report: Report, folder: Path, texts: list[str], asked: list[str], embedder: Precomputed) -> None:
    path, case, stored = folder / "agent.db", f"{len(texts):,} entries", embedder.vectors[: len(texts)]
    report.add(case, OURS, anyio.run(fill, path, embedder, texts))
    chroma = None
    if report.settings.peers:
        try:
            chroma, start = Chroma(folder / "chroma"), time.perf_counter()
            chroma.add(texts, stored, [_metadata(row) for row in range(len(texts))])
            chroma.search(stored[0])
            report.add(case, CHROMA, {WRITE: time.perf_counter() - start})
        except Skipped as reason:
            report.skip(CHROMA, str(reason))
    vectors = embedder.vectors[len(texts) :]
    for name, key, groups in (
        (UNFILTERED, "", 1),
        ("filter passing 1%", "client", 100),
        ("filter passing 50%", "half", 2),
    ):
        queries = []
        for number in range(_FILTERED_QUERIES if key else _QUERIES):
            group = number % groups
            nearest = {group + groups * row for row in _nearest(stored[group::groups], vectors[number])}
            queries.append(_Query(asked[number], vectors[number], {key: group} if key else None, nearest))
        systems: dict[str, Callable[[], Sample]] = {
            OURS: partial(anyio.run, _search, path, embedder, queries)
        }
        if chroma:
            systems[CHROMA] = partial(_search_chroma, chroma, queries)
        report.interleave(f"{case}, {name}", systems)
    ours = partial(anyio.run, _others, path, embedder, asked)
    report.interleave(case, {OURS: ours, SCAN: partial(_measure_scan, path, vectors[:20])})


async def fill(path: Path, embedder: Precomputed, texts: list[str]) -> Sample:
    events = [{"id": str(row), "content": text, "metadata": _metadata(row)} for row, text in enumerate(texts)]
    async with Memory(path, embedder=embedder) as memory:
        start = time.perf_counter()
        await memory.record_many(events)
        await memory.search(texts[0], mode="semantic")
        return {WRITE: time.perf_counter() - start}


def _metadata(row: int) -> dict[str, int]:
    return {"client": row % 100, "half": row % 2}


async def _search(path: Path, embedder: Precomputed, queries: list[_Query]) -> Sample:
    async with Memory(path, embedder=embedder) as memory:
        await memory.catch_up()
        start = time.perf_counter()
        hits = [await memory.search(query.text, mode="semantic", where=query.where) for query in queries]
        return _scored([[int(hit["id"]) for hit in each] for each in hits], queries, start)


def _search_chroma(chroma: Chroma, queries: list[_Query]) -> Sample:
    start = time.perf_counter()
    return _scored([chroma.search(query.vector, query.where) for query in queries], queries, start)


def _scored(found: list[list[int]], queries: list[_Query], start: float) -> Sample:
    milliseconds = 1000 * (time.perf_counter() - start) / len(queries)
    right = sum(len(query.nearest.intersection(rows)) for rows, query in zip(found, queries, strict=True))
    return {SEARCH: milliseconds, RECALL: right / (K * len(queries))}


async def _others(path: Path, embedder: Precomputed, queries: list[str]) -> Sample:
    async def milliseconds(call: Callable[[str], Awaitable[object]], texts: list[str]) -> float:
        start = time.perf_counter()
        for text in texts:
            await call(text)
        return 1000 * (time.perf_counter() - start) / len(texts)

    async with Memory(path) as memory:
        open_keyword = await milliseconds(memory.search, [max(queries[0].split(), key=len)])
    async with Memory(path, namespace="writes") as memory:
        record = await milliseconds(memory.record, queries)
        await memory.import_data({"format_version": 1}, replace=True)
    async with Memory(path, embedder=embedder) as memory:
        return {
            OPEN_SEMANTIC: await milliseconds(partial(memory.search, mode="semantic"), queries[:1]),
            OPEN_KEYWORD: open_keyword,
            KEYWORD: await milliseconds(memory.search, queries),
            COMMON: await milliseconds(memory.search, [_COMMON_WORDS] * 20),
            HYBRID: await milliseconds(partial(memory.search, mode="hybrid"), queries),
            RECORD: record,
        }


def _measure_scan(path: Path, queries: Vectors) -> Sample:
    start = time.perf_counter()
    opened, *_, end = (time.perf_counter() for _ in scan(path, queries))
    return {SEARCH: 1000 * (end - opened) / (len(queries) - 1), OPEN_SEMANTIC: 1000 * (opened - start)}


def scan(path: Path, queries: Vectors) -> Iterator[list[Any]]:
    """Read every vector of a store, and yield each query's nearest entries."""
    with closing(sqlite3.connect(path)) as connection:
        ids, blobs = zip(*connection.execute("SELECT id, vector FROM vectors"), strict=True)
        vectors = np.frombuffer(b"".join(blobs), np.float32).reshape(len(ids), -1)
        for query in queries:
            rows = [ids[row] for row in _nearest(vectors, query)]
            marks = ",".join("?" * len(rows))
            yield connection.execute(f"SELECT * FROM bodies WHERE id IN ({marks})", rows).fetchall()


def _nearest(vectors: Vectors, query: Vectors) -> list[int]:
    return list(np.argpartition(vectors @ query, -K)[-K:].tolist())
