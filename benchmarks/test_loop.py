from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import loop
from benchmarks.margin import NOISE


def test_step_1000_costs_what_step_10_does(benchmark):
    report = Report("loop", Settings(repeats=7))
    benchmark.pedantic(loop.run, (report,), rounds=1)
    assert report.find(loop.CASE, OURS, loop.GROWTH).median <= 1 / NOISE
