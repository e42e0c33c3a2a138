"""How often a search puts the right text first, beside bm25s and Chroma."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio
import click
import numpy as np

from apollia_core import Runtime
from apollia_core.bench.peers.stores import Chroma, bm25s_search
from apollia_core.bench.report.results import OURS, Metric, Report, Sample
from apollia_core.bench.workloads.retrieval import Labelled, manuals, wordnet
from apollia_core.bench.workloads.vectors import Precomputed, Vectors, kept_vectors, onnx_embedder
from apollia_core.machine import default_threads
from apollia_core.memory import Memory
from apollia_core.models import DEFAULT_EMBEDDING_MODEL, DEFAULT_RERANK_MODEL

FIRST = Metric("first", "%", "higher")
IN_TEN = Metric("in the first ten", "%", "higher")
TIME = Metric("search", "ms", "lower")
MODES = ("keyword", "semantic", "hybrid")
STEMMED = "bm25s, stemmed"

OPTIONS = [
    click.Option(
        ["--manuals", "folder"], default="/usr/share/man", type=Path, help="Where the man pages are."
    ),
    click.Option(["--embedding-model"], default=DEFAULT_EMBEDDING_MODEL, show_default=True),
    click.Option(["--rerank-model"], default=DEFAULT_RERANK_MODEL, show_default=True),
    click.Option(["--reranked"], default=100, show_default=True, help="Queries of each case to rerank for."),
]


def run(
    report: Report,
    folder: Path = Path("/usr/share/man"),
    embedding_model: str = DEFAULT_EMBEDDING_MODEL,
    rerank_model: str = DEFAULT_RERANK_MODEL,
    reranked: int = 100,
) -> None:
    cases = {"WordNet": wordnet(500, 200) if report.settings.quick else wordnet(4000, 2000)}
    try:
        cases |= {} if report.settings.quick else manuals(folder)
    except FileNotFoundError as error:
        report.skip("manuals", str(error))
    report.note("Vectors are kept in the cache, so times leave out the embedder. They include the reranker.")
    threads = report.settings.threads or default_threads()
    with Runtime(embedding_model=embedding_model, rerank_model=rerank_model, threads=threads) as runtime:
        for case, data in cases.items():
            rows = list(range(1, len(data.queries), 2))  # The even ones chose the weight of hybrid search.
            report.note(f"{case}: {len(data.texts):,} texts and {len(rows):,} queries.")
            memory = Memory(
                ":memory:", embedder=embedded(runtime, embedding_model, data), reranker=runtime.reranker()
            )
            anyio.run(_ours, report, case, memory, data, rows, reranked)
            if report.settings.peers:
                report.interleave(case, _peers(data, rows, threads), repeats=1)


def embedded(runtime: Runtime, model: str, data: Labelled) -> Precomputed:
    documents = kept_vectors(model, data.texts, runtime.blocking.embed_many)
    queries = kept_vectors(
        f"{model} queries", data.queries, lambda texts: runtime.blocking.embed_many(texts, kind="query")
    )
    return Precomputed(data.texts + data.queries, np.concatenate([documents, queries]))


async def _ours(
    report: Report, case: str, memory: Memory, data: Labelled, rows: list[int], reranked: int
) -> None:
    async def measure(rows: list[int], **options: Any) -> Sample:
        start = time.perf_counter()
        hits = [await memory.search(data.queries[row], **options) for row in rows]
        milliseconds = 1000 * (time.perf_counter() - start) / len(rows)
        return {**_accuracy([[int(hit["id"]) for hit in each] for each in hits], rows), TIME: milliseconds}

    async with memory:
        await memory.record_many({"id": str(row), "content": text} for row, text in enumerate(data.texts))
        await memory.catch_up()
        for mode in MODES:
            report.add(case, f"{OURS}, {mode}", await measure(rows, mode=mode))
        if some := rows[:reranked]:
            await memory.search(data.queries[0], rerank=1, limit=1)  # Loads the model.
            for name, rerank in (("hybrid", False), ("hybrid, reranked", True)):
                sample = await measure(some, mode="hybrid", rerank=rerank)
                report.add(f"{case}, {len(some)} queries", f"{OURS}, {name}", sample)


def _peers(data: Labelled, rows: list[int], threads: int) -> dict[str, Callable[[], Sample]]:
    queries = [data.queries[row] for row in rows]

    def chroma() -> Sample:
        def embed(texts: list[str]) -> Vectors:
            return kept_vectors("Chroma's default", texts, lambda texts: onnx_embedder(threads)(texts))

        with tempfile.TemporaryDirectory() as folder:
            store = Chroma(Path(folder))
            store.add(data.texts, embed(data.texts))
            return _accuracy([store.search(query) for query in embed(queries)], rows)

    return {
        "bm25s": lambda: _accuracy(bm25s_search(data.texts, queries, None), rows),
        STEMMED: lambda: _accuracy(bm25s_search(data.texts, queries, data.language), rows),
        "Chroma": chroma,
    }


def _accuracy(found: list[list[int]], rows: list[int]) -> Sample:
    pairs = list(zip(found, rows, strict=True))
    return {
        FIRST: 100 * sum(each[:1] == [row] for each, row in pairs) / len(rows),
        IN_TEN: 100 * sum(row in each for each, row in pairs) / len(rows),
    }
