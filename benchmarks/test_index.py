from itertools import cycle

import numpy as np
import pytest

from apollia_core import VectorIndex
from apollia_core.bench.peers.indexes import PEERS, Apollia
from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import index
from apollia_core.bench.workloads.vectors import K, embedded_glosses
from benchmarks import timing


def measure(part):
    index.run(report := Report("index", Settings(quick=True, threads=2, repeats=1)), [part])
    return report


@pytest.fixture(scope="module")
def task():
    return index.split(embedded_glosses(10_000 + index.QUERIES))


@pytest.fixture(scope="module")
def ours(task):
    (built := Apollia()).build(task.vectors, threads=1)
    return built


@pytest.fixture(scope="module")
def symphony(task):
    (built := PEERS["symphonyqg-8"]()).build(task.vectors, threads=1)
    return built


def asking(search, task):
    """Each call makes the next 200 queries."""
    batches = cycle(np.split(task.queries[:, None], 5))
    return lambda: [search(query) for query in next(batches)]


def at_recall(contender, task, recall):
    return asking(contender.searcher(index.smallest_ef(contender, task, recall)), task)


def test_a_build_is_twice_as_fast_as_symphonyqgs(task):
    ours, theirs = (lambda new=new: new().build(task.vectors, 1) for new in (Apollia, PEERS["symphonyqg-8"]))
    timing.hold(ours, theirs, at_most=1 / 2, lead=3)


def test_adding_ten_times_the_vectors_one_by_one_costs_at_most_sixteen_times_as_much(task):
    def add(count):
        built = VectorIndex(task.vectors.shape[1])
        for key in range(count):
            built.add([key], task.vectors[key])

    timing.hold(lambda: add(10_000), timing.repeated(4, add, 1_000), at_most=16 / 4, lead=3)


@pytest.mark.parametrize("recall", index.TARGETS)
def test_a_search_is_a_fifth_faster_than_symphonyqgs(hold, task, ours, symphony, recall):
    hold(at_recall(ours, task, recall), at_recall(symphony, task, recall), at_most=1 / 1.2)


def test_the_default_ef_is_at_least_half_as_fast_as_a_tuned_one(hold, task, ours):
    hold(asking(ours.searcher(None), task), at_recall(ours, task, 0.95), at_most=2)


@pytest.mark.parametrize("is_new", [False, True], ids=["kept filter", "new filter"])
@pytest.mark.parametrize("matches", [10, 100, 1000])
def test_a_filter_is_no_slower_than_a_scan_of_its_matches(hold, task, ours, matches, is_new):
    """The scan gathers the matching rows beforehand, unless the filter is new at each call."""
    rows = np.random.default_rng(0).choice(len(task.vectors), matches, replace=False)
    allowed, gathered = rows.astype(np.uint64), task.vectors[rows]
    filters = cycle([allowed, allowed[::-1].copy()] if is_new else [allowed])
    search = asking(lambda query: ours.index.search(query, K, allow=next(filters)), task)
    scan = asking(lambda query: index.scan(task.vectors[rows] if is_new else gathered, query), task)
    hold(search, scan, at_most=1)


def test_the_index_is_accurate_by_default_and_smaller_than_hnswlib():
    report = measure("compare")
    assert report.ratio("real, build", index.DISK, "hnswlib") >= 1.9
    assert report.ratio("real, build", index.MEMORY, "hnswlib") >= 1.5
    assert report.find("real, recall 0.95", index.UNTUNED, index.RECALL).median >= 0.95


def test_a_filter_costs_no_recall():
    report = measure("filters")
    for share in ("0.1%", "1.0%", "10.0%"):
        assert report.find(f"filter passing {share}", OURS, index.FEWEST).median == 10
        assert report.find(f"filter passing {share}", OURS, index.RECALL).median >= 0.95


def test_duplicates_cost_no_recall():
    report = measure("duplicates")
    for case in ("other queries", "queries near them"):
        assert report.find(f"1,000 duplicates, {case}", OURS, index.RECALL).median >= 0.95


def test_churn_costs_neither_recall_nor_room():
    report = measure("churn")
    for case in ("after churn", f"after churn, ef {index.NARROW_EF}"):
        churned, fresh = (report.find(case, name, index.RECALL).median for name in (OURS, index.FRESH))
        assert churned >= fresh - 0.01
    assert report.ratio("after churn", index.MEMORY, index.FRESH) >= 1 / 1.2
