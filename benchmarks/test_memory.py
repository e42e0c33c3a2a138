from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice

import pytest
from anyio.from_thread import start_blocking_portal

from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import memory
from apollia_core.bench.workloads.vectors import Precomputed, embedded_glosses, glosses
from apollia_core.memory import Memory

SMALL, LARGE, QUERIES = 1_000, 10_000, 100


@pytest.fixture(scope="module")
def portal():
    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture(scope="module")
def texts():
    return glosses(LARGE + QUERIES)


@pytest.fixture(scope="module")
def embedder(texts):
    return Precomputed(texts, embedded_glosses(len(texts)))


@pytest.fixture(scope="module")
def paths(tmp_path_factory, portal, embedder, texts):
    paths = {size: tmp_path_factory.mktemp("memory") / "agent.db" for size in (LARGE, SMALL)}
    for size, path in paths.items():
        portal.call(memory.fill, path, embedder, texts[:size])
    return paths


def test_semantic_search_of_ten_thousand_entries_is_accurate():
    memory.run(report := Report("memory", Settings(repeats=1)), [LARGE])
    assert report.find(f"10,000 entries, {memory.UNFILTERED}", OURS, memory.RECALL).median >= 0.95


def test_opening_to_a_semantic_result_is_as_fast_as_a_scan(hold, portal, paths, embedder, texts):
    async def ours():
        async with Memory(paths[LARGE], embedder=embedder) as store:
            assert await store.search(texts[-1], mode="semantic")

    hold(
        partial(portal.call, ours), lambda: list(memory.scan(paths[LARGE], embedder.vectors[-1:])), at_most=1
    )


@pytest.mark.parametrize("action", ["search", "record"])
def test_ten_times_the_entries_cost_at_most_three_times_as_much(hold, portal, paths, embedder, texts, action):
    async def ten_calls(store, queries):
        for query in islice(queries, 10):
            await (store.search(query, mode="semantic") if action == "search" else store.record(query))

    options = {"embedder": embedder} if action == "search" else {"namespace": "writes"}
    with ExitStack() as stack:
        stores = [
            stack.enter_context(portal.wrap_async_context_manager(Memory(p, **options)))
            for p in paths.values()
        ]
        large, small = (partial(portal.call, ten_calls, store, cycle(texts[LARGE:])) for store in stores)
        hold(large, small, at_most=3)
