import json

import pytest
from click.testing import CliRunner

from apollia_core.bench.command import SUITES, main
from apollia_core.bench.report import record
from apollia_core.bench.report.results import OURS, Metric, Report, Skipped
from apollia_core.bench.running.process import in_fresh_process, peak_memory
from apollia_core.bench.suites import stream

TIME = Metric("time", "s", "lower")


def bench(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


def test_systems_take_turns_and_a_skipped_one_is_named():
    order = []

    def system(name):
        order.append(name)
        if name == "absent":
            raise Skipped("not installed")
        return {TIME: len(order)}

    report = Report("suite")
    report.interleave("case", {name: lambda name=name: system(name) for name in (OURS, "absent", "peer")})
    assert order == [OURS, "absent", "peer", OURS, "peer", OURS, "peer"]
    assert report.skipped == {"absent": "not installed"}
    assert report.ratio("case", TIME, "peer") == 5 / 4


@pytest.mark.parametrize(("better", "best", "ratio"), [("lower", "a", 1.5), ("higher", "b", 0.25)])
def test_the_ratio_is_against_the_best_peer_and_never_a_variant_of_ours(better, best, ratio):
    metric, report = Metric("m", "", better), Report("suite")
    for system, value in {OURS: 2, f"{OURS} low": 1, f"{OURS} high": 9, "a": 3, "b": 8}.items():
        report.add("case", system, {metric: value})
    assert report.best_peer("case", metric).system == best
    assert report.ratio("case", metric, best) == ratio


def test_a_run_is_saved_plotted_and_compared(tmp_path):
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    first = bench("--quick", "stream", "--json", saved, "--plot", chart)
    assert first.exit_code == 0, first.output
    assert f"x the best other, {stream.ANYIO}" in first.stdout
    assert stream.ANYIO in chart.read_text()

    data = json.loads(saved.read_text())
    assert data["machine"]["cores"] >= 1
    data["suites"][0]["results"][0]["values"] = [1.0]
    saved.write_text(json.dumps(data), encoding="utf-8-sig")
    assert "x better" in bench("stream", "--quick", "--compare", saved).stdout


def test_an_interrupted_run_keeps_what_it_measured(tmp_path, monkeypatch):
    def run(report):
        report.add("case", OURS, {TIME: 12.5})
        raise KeyboardInterrupt

    monkeypatch.setattr(stream, "run", run)
    result = bench("stream", "--json", tmp_path / "run.json")
    assert result.exit_code == 1
    assert "12.5" in result.stdout
    assert record.load(tmp_path / "run.json")[0].find("case", OURS, TIME).values == [12.5]


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("--compare", "other.json", "was not written by --json"),
        ("--json", "missing/run.json", "does not exist"),
        ("--plot", "chart.doc", "takes a .svg"),
    ],
)
def test_a_bad_file_is_refused_before_measuring(tmp_path, option, name, message):
    (tmp_path / "other.json").write_text("[]")
    result = bench("stream", option, tmp_path / name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_loads(suite):
    assert "--repeats" in bench(suite, "--help").stdout


def test_a_fresh_process_does_not_inherit_our_peak_memory():
    ballast = b"x" * (200 * 2**20)
    assert in_fresh_process(peak_memory) < len(ballast) / 2**20 < peak_memory()


@pytest.mark.parametrize("suite", ["parser", "loop", "backends"])
def test_a_suite_that_needs_no_model_runs(suite, tmp_path):
    assert bench(suite, "--quick", "--json", tmp_path / "run.json").exit_code == 0
    (report,) = record.load(tmp_path / "run.json")
    assert report.results and not report.skipped


def test_with_no_suite_there_is_progress_and_then_one_screen(monkeypatch):
    monkeypatch.setattr("apollia_core.bench.command.REDUCED_PASS", ("stream", "parser"))
    result = bench()
    assert result.stderr.startswith("[1/2] ") and len(result.stderr.splitlines()) == 2
    assert len(result.stdout.splitlines()) < 12
    assert result.stdout.index("stream") < result.stdout.index("parser")
