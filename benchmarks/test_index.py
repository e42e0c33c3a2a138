from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import index
from benchmarks.margin import NOISE

SYMPHONY = "symphonyqg-8"


def measure(benchmark, part, **options):
    report = Report("index", Settings(quick=True, threads=2))
    benchmark.pedantic(index.run, (report, [part]), options, rounds=1)
    return report


def test_the_index_is_faster_and_smaller_than_its_peers(benchmark):
    report = measure(benchmark, "compare", against=["hnswlib", SYMPHONY])
    assert report.ratio("real, recall 0.95", index.RATE, SYMPHONY) >= 1.2 * NOISE
    assert report.ratio("real, recall 0.99", index.RATE, SYMPHONY) >= 1.2 * NOISE
    assert report.ratio("real, build", index.BUILD, SYMPHONY) >= 2 * NOISE
    assert report.ratio("real, build", index.DISK, "hnswlib") >= 1.9
    assert report.ratio("real, build", index.MEMORY, "hnswlib") >= 1.5
    assert report.find("real, recall 0.95", index.UNTUNED, index.RECALL).median >= 0.95
    assert report.ratio("real, recall 0.95", index.RATE, OURS, index.UNTUNED) >= 0.5 * NOISE


def test_a_filter_is_no_slower_than_a_scan_of_its_matches(benchmark):
    report = measure(benchmark, "filters")
    for share in ("0.1%", "1.0%", "10.0%"):
        case = f"filter passing {share}"
        assert report.find(case, OURS, index.FEWEST).median == 10
        assert report.find(case, OURS, index.RECALL).median >= 0.95
        assert report.ratio(case, index.RATE, index.GATHERED_SCAN) >= NOISE
        assert report.ratio(case, index.RATE, index.SCAN, index.NEW_FILTER) >= NOISE


def test_duplicates_cost_no_recall(benchmark):
    report = measure(benchmark, "duplicates")
    for case in ("other queries", "queries near them"):
        assert report.find(f"1,000 duplicates, {case}", OURS, index.RECALL).median >= 0.95


def test_churn_costs_neither_recall_nor_room(benchmark):
    report = measure(benchmark, "churn")
    for case in ("after churn", f"after churn, ef {index.NARROW_EF}"):
        churned, fresh = (report.find(case, name, index.RECALL).median for name in (OURS, index.FRESH))
        assert churned >= fresh - 0.01
    assert report.ratio("after churn", index.MEMORY, index.FRESH) >= 1 / 1.2
