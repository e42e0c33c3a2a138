from apollia_core.bench.report.results import Report, Settings
from apollia_core.bench.suites import stream


def test_token_stream_is_twenty_times_as_fast_as_a_memory_stream(benchmark):
    report = Report("stream", Settings(quick=True))
    benchmark.pedantic(stream.run, (report,), rounds=1)
    assert report.ratio("one writer thread", stream.RATE, stream.ANYIO) >= 20
