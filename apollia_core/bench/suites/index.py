"""The vector index against hnswlib, faiss, usearch and rabitqlib: speed at equal recall, build and size.

Other parts measure filters, churn, duplicates, wide vectors and a million of them.
"""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np

from apollia_core.bench.peers.indexes import PEERS, Apollia, Contender, Search
from apollia_core.bench.report.results import OURS, Metric, Report, Sample, seconds_per_call
from apollia_core.bench.running.process import in_fresh_process, resident_memory
from apollia_core.bench.workloads.vectors import K, Task, Vectors, embedded_glosses, synthetic
from apollia_core.machine import default_threads

RATE = Metric("throughput", "queries/s", "higher")
BUILD = Metric("build", "s", "lower")
DISK = Metric("on disk", "bytes/vector", "lower")
MEMORY = Metric("in memory", "bytes/vector", "lower")
RECALL = Metric("recall@10")
EF = Metric("ef")
FEWEST = Metric("fewest results")

QUERIES = 1_000
TARGETS = (0.95, 0.99)
LARGEST_EF = 2048
CHURN_ROUNDS = 20
NARROW_EF = 20  # Shows damage to the graph that a wider walk would make up for.
UNTUNED = f"{OURS}, default ef"
FRESH = f"{OURS}, built afresh"
NEW_FILTER = f"{OURS}, a new filter each call"
SCAN = "numpy scan"
GATHERED_SCAN = "numpy scan, gathered beforehand"

PARTS = ("compare", "filters", "duplicates", "churn", "granite", "wide", "million")
OPTIONS = [
    click.Option(["--part"], type=click.Choice(PARTS), multiple=True, default=PARTS[:3], show_default=True),
    click.Option(["--size"], type=click.IntRange(10_000), default=None, help="Vectors to store [100,000]."),
    click.Option(
        ["--against"],
        type=click.Choice(list(PEERS)),
        multiple=True,
        default=(),
        help="Only these peers. Otherwise all with --peers, and hnswlib on the real vectors without.",
    ),
]


def run(
    report: Report, part: Sequence[str] = PARTS[:3], size: int | None = None, against: Sequence[str] = ()
) -> None:
    size = size or (10_000 if report.settings.quick else 100_000)
    threads = report.settings.threads or default_threads()
    peers = against or (list(PEERS) if report.settings.peers else [])
    report.note(f"One query per call on one thread, k = {K}; each index is built once, on {threads} threads.")
    if set(part) - {"granite", "wide", "million"}:
        task = split(embedded_glosses(size + QUERIES))
        report.note(f"Real vectors: {size:,} WordNet glosses embedded by all-MiniLM-L6-v2.")
        if "compare" in part:
            compare(report, "real", task, peers or ["hnswlib"], threads)
        for name, measure in {"filters": filters, "duplicates": duplicates, "churn": churn}.items():
            if name in part:
                measure(report, task, threads)
    if "granite" in part:
        report.note(
            f"Real vectors of 768 dimensions: {size:,} WordNet glosses embedded by the default model."
        )
        task = split(embedded_glosses(size + QUERIES, threads, "granite"))
        compare(report, "real, 768 dimensions", task, peers or ["hnswlib"], threads)
    shapes = [(size, 768), (size, 1536)] * ("wide" in part) + [(10 * size, 384)] * ("million" in part)
    for count, dim in shapes:
        task = split(synthetic(count + QUERIES, dim))
        compare(report, f"synthetic {count:,} x {dim}", task, peers, threads)


def compare(report: Report, label: str, task: Task, peers: Sequence[str], threads: int) -> None:
    ours = Apollia()
    contenders: dict[str, Contender] = {OURS: ours}
    for name in peers:
        try:
            contenders[name] = PEERS[name]()
        except ImportError as error:
            report.skip(name, f"{error.name} is missing: pip install 'apollia_core[index-peers]'")
    for name, contender in contenders.items():
        start = time.perf_counter()
        contender.build(task.vectors, threads)
        seconds = time.perf_counter() - start
        report.add(f"{label}, build", name, {BUILD: seconds, **_sizes(name, contender, task.vectors)})
    for target in TARGETS:
        systems: dict[str, Callable[[], Sample]] = {}
        for name, contender in contenders.items():
            if ef := smallest_ef(contender, task, target):
                systems[name] = partial(_time_at, contender, task, ef)
            else:
                report.note(f"{label}: {name} stays below recall {target} up to ef {LARGEST_EF}.")
        if target == TARGETS[0]:
            systems[UNTUNED] = partial(_time, ours.searcher(None), task)
        report.interleave(f"{label}, recall {target}", systems)


def filters(report: Report, task: Task, threads: int) -> None:
    search = _built(task.vectors, threads).index.search
    for share in (0.001, 0.01, 0.1):
        count = len(task.vectors)
        allowed = np.random.default_rng(0).choice(count, int(count * share), replace=False).astype(np.uint64)
        report.interleave(f"filter passing {share:.1%}", _filtered_systems(search, task, allowed))


def _filtered_systems(
    search: Callable[..., tuple[np.ndarray, Vectors]], task: Task, allowed: np.ndarray
) -> dict[str, Callable[[], Sample]]:
    rows = allowed.astype(np.intp)
    matches = Task(task.vectors[rows], task.queries[:200])
    place = np.full(len(task.vectors), -1)
    place[rows] = np.arange(len(rows))

    def ours(*in_turn: np.ndarray) -> Sample:
        allow = itertools.cycle(in_turn).__next__
        fewest = min(len(search(query, K, allow=allow())[0]) for query in matches.queries)
        return {**_time(lambda query: place[search(query, K, allow=allow())[0]], matches), FEWEST: fewest}

    return {
        OURS: partial(ours, allowed),
        NEW_FILTER: partial(ours, allowed, allowed[::-1].copy()),  # The index keeps only the last.
        SCAN: partial(_time, lambda query: scan(task.vectors[rows], query), matches),
        GATHERED_SCAN: partial(_time, lambda query: scan(matches.vectors, query), matches),
    }


def scan(vectors: Vectors, query: Vectors) -> np.ndarray:
    similarities = vectors @ query[0]
    best = np.argpartition(similarities, -K)[-K:]
    return best[np.argsort(-similarities[best])]


def duplicates(report: Report, task: Task, threads: int) -> None:
    vectors = task.vectors.copy()
    vectors[np.random.default_rng(0).choice(len(vectors), 1_000, replace=False)] = task.queries[0]
    search = _built(vectors, threads).searcher(None)
    around = 0.6 * task.queries[0] + task.queries  # The copies then rank about tenth.
    around /= np.linalg.norm(around, axis=1, keepdims=True)
    for case, queries in {"other queries": task.queries, "queries near them": around}.items():
        report.add(f"1,000 duplicates, {case}", OURS, _time(search, Task(vectors, queries)))


def churn(report: Report, task: Task, threads: int) -> None:
    """Each round removes half of the vectors, and adds as many others under their keys."""
    count, random = len(task.vectors) * 2 // 3, np.random.default_rng(0)
    vectors, spare = task.vectors[:count].copy(), task.vectors[count : count + count // 2].copy()
    churned = _built(vectors, threads)
    start = time.perf_counter()
    for _ in range(CHURN_ROUNDS):
        keys = random.choice(count, len(spare), replace=False)
        vectors[keys], spare = spare, vectors[keys]
        churned.index.remove(keys, threads=threads)
        churned.index.add(keys, vectors[keys], threads=threads)
    report.note(
        f"Churn: {CHURN_ROUNDS} rounds on {count:,} vectors took {time.perf_counter() - start:.0f} s."
    )
    final = Task(vectors, task.queries)
    for name, contender in {OURS: churned, FRESH: _built(vectors, threads)}.items():
        sample = {**_time(contender.searcher(None), final), **_sizes(OURS, contender, vectors)}
        report.add("after churn", name, {**sample, MEMORY: contender.index.nbytes / count})
        report.add(f"after churn, ef {NARROW_EF}", name, _time(contender.searcher(NARROW_EF), final))


def split(vectors: Vectors) -> Task:
    return Task(vectors[QUERIES:], vectors[:QUERIES])


def _built(vectors: Vectors, threads: int) -> Apollia:
    ours = Apollia()
    ours.build(vectors, threads)
    return ours


def answers(search: Search, task: Task) -> list[np.ndarray]:
    return [search(query) for query in task.queries[:, None]]


def smallest_ef(contender: Contender, task: Task, target: float) -> int | None:
    def reaches(ef: int) -> bool:
        return task.recall(answers(contender.searcher(ef), task)) >= target

    low, high = K - 1, 16
    while not reaches(high):
        if high == LARGEST_EF:
            return None
        low, high = high, 2 * high
    while high - low > max(1, high // 64):
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return high


def _time(search: Search, task: Task) -> Sample:
    recall = task.recall(answers(search, task))
    return {RATE: len(task.queries) / seconds_per_call(lambda: answers(search, task)), RECALL: recall}


def _time_at(contender: Contender, task: Task, ef: int) -> Sample:
    return {**_time(contender.searcher(ef), task), EF: ef}


def _sizes(name: str, contender: Contender, vectors: Vectors) -> Sample:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "index")
        contender.save(str(path))
        memory = in_fresh_process(_bytes_once_loaded, name, str(path), vectors.shape[1])
        return {DISK: path.stat().st_size / len(vectors), MEMORY: memory / len(vectors)}


def _bytes_once_loaded(name: str, path: str, dim: int) -> float:
    contender = Apollia() if name == OURS else PEERS[name]()
    before = resident_memory()
    contender.load(path, dim)
    return (resident_memory() - before) * 2**20
