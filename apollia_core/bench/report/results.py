"""How a suite measures and reports."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

OURS = "apollia"  # A system whose name starts with this is not a peer.


@dataclass(frozen=True, slots=True)
class Settings:
    """The options that every suite shares."""

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"
    repeats: int = 3
    threads: int | None = None
    peers: bool = False
    quick: bool = False  # The reduced pass: a smaller workload of the same kind.


@dataclass(frozen=True, slots=True)
class Metric:
    """Something measured. Only a metric with a `better` side gets ratios."""

    name: str
    unit: str = ""
    better: Literal["lower", "higher"] | None = None

    def advantage(self, value: float, reference: float) -> float | None:
        """How many times better `value` is than `reference`."""
        if self.better is None or value <= 0 or reference <= 0:
            return None
        return reference / value if self.better == "lower" else value / reference


Sample: TypeAlias = Mapping[Metric, float]


@dataclass(slots=True)
class Result:
    """Every value of one metric, for one system in one case."""

    case: str
    system: str
    metric: Metric
    values: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.values)


class Skipped(Exception):
    """Raised by a system that cannot be measured; the message says why."""


@dataclass
class Report:
    """One suite's results. `on_progress` is told of each as it arrives."""

    suite: str
    settings: Settings = field(default_factory=Settings)
    on_progress: Callable[[str], None] = lambda line: None
    results: list[Result] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def interleave(
        self, case: str, systems: Mapping[str, Callable[[], Sample]], *, repeats: int | None = None
    ) -> None:
        """Measure each system in turn, round after round, so that drift in the machine reaches all alike."""
        remaining = dict(systems)
        for _ in range(self.settings.repeats if repeats is None else repeats):
            for system, measure in list(remaining.items()):
                try:
                    self.add(case, system, measure())
                except Skipped as reason:
                    self.skip(system, str(reason))
                    del remaining[system]

    def add(self, case: str, system: str, sample: Sample) -> None:
        for metric, value in sample.items():
            result = self.find(case, system, metric)
            if result is None:
                self.results.append(result := Result(case, system, metric))
            result.values.append(float(value))
        values = ", ".join(f"{m.name} {figure(v)} {m.unit}".rstrip() for m, v in sample.items())
        self.on_progress(f"{self.suite}, {case}, {system}: {values}")

    def skip(self, system: str, reason: str) -> None:
        self.skipped[system] = reason
        self.on_progress(f"{self.suite}: skipped {system}: {reason}")

    def note(self, text: str) -> None:
        """Add a line that a reader needs to judge the figures."""
        if text not in self.notes:
            self.notes.append(text)
            self.on_progress(f"{self.suite}: {text}")

    def find(self, case: str, system: str, metric: Metric) -> Result | None:
        return next((r for r in self.results if (r.case, r.system, r.metric) == (case, system, metric)), None)

    def ratio(self, case: str, metric: Metric, reference: str, system: str = OURS) -> float | None:
        """How many times better the median of `system` is than that of `reference`."""
        result, other = self.find(case, system, metric), self.find(case, reference, metric)
        return metric.advantage(result.median, other.median) if result and other else None

    def ranked_peers(self, case: str, metric: Metric) -> list[Result]:
        """Every other system's result, best first."""
        peers = [r for r in self.results if (r.case, r.metric) == (case, metric)]
        peers = [r for r in peers if metric.better and not r.system.startswith(OURS)]
        return sorted(peers, key=lambda result: result.median, reverse=metric.better == "higher")

    def best_peer(self, case: str, metric: Metric) -> Result | None:
        return next(iter(self.ranked_peers(case, metric)), None)


def seconds_per_call(function: Callable[[], object], *, at_least: float = 0.2) -> float:
    """Time a short function over enough calls to fill `at_least` seconds."""
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        elapsed = time.perf_counter() - start
        if elapsed >= at_least:
            return elapsed / calls
        calls = min(calls * 10, int(calls * 1.2 * at_least / max(elapsed, 1e-9)) + 1)


def figure(value: float) -> str:
    """Three or four significant digits, and no exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{4 if abs(value) >= 10 else 3}g}"
