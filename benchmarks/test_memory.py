from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import memory


def test_semantic_search_stays_accurate_and_hardly_slows_as_the_store_grows(benchmark):
    report = Report("memory", Settings(quick=True))
    benchmark.pedantic(memory.run, (report, (1_000, 10_000)), rounds=1)

    def growth(metric):
        small, large = (report.find(f"{size} entries", OURS, metric).median for size in ("1,000", "10,000"))
        return large / small

    assert report.find("10,000 entries", OURS, memory.RECALL).median >= 0.95
    assert growth(memory.SEMANTIC) <= 3
    assert growth(memory.RECORD) <= 3
    assert report.ratio("10,000 entries", memory.OPEN_SEMANTIC, memory.SCAN) >= 1
