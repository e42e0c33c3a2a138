from apollia_core.bench.report.results import Report, Settings
from apollia_core.bench.suites.backends import CPU, SDK, run
from benchmarks.margin import NOISE


def test_a_streamed_reply_costs_at_most_a_tenth_more_than_with_the_bare_sdk(benchmark):
    report = Report("backends", Settings(quick=True))
    benchmark.pedantic(run, (report,), rounds=1)
    ratios = {result.case: report.ratio(result.case, CPU, SDK) for result in report.results}
    assert len(ratios) == 10 and not report.skipped
    assert min(ratios.values()) >= NOISE / 1.1, ratios
