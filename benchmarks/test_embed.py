from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import embed
from benchmarks.margin import NOISE


def test_embed_many_is_two_and_a_half_times_llama_cpp_python(benchmark):
    report = Report("embed", Settings(quick=True))
    benchmark.pedantic(embed.run, (report,), rounds=1)
    assert report.ratio(embed.CASE, embed.RATE, embed.LLAMA) >= 2.5 * NOISE
    assert report.find(embed.CASE, OURS, embed.COSINE_LOSS).median <= 1 - 0.998
