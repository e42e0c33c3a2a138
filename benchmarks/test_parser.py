from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import parser
from benchmarks.margin import NOISE


def test_the_parser_beats_jiter_streamed_and_json_loads_whole(benchmark):
    report = Report("parser", Settings(quick=True, repeats=5))
    benchmark.pedantic(parser.run, (report,), rounds=1)
    assert report.ratio("streamed, 200 B", parser.PER_CHUNK, parser.JITER) >= 5 * NOISE
    short, long = (report.find(f"streamed, {size}", OURS, parser.PER_CHUNK) for size in ("200 B", "1 MB"))
    assert long.median <= short.median / NOISE
    for shape in ("a file", "records"):
        for size in parser.SIZES:
            assert report.ratio(f"whole, {shape}, {size}", parser.PER_CALL, parser.JSON) >= NOISE, (
                shape,
                size,
            )
