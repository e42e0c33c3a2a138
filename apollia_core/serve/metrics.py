"""`/metrics`, in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from apollia_core.serve.parts import Part
from apollia_core.types import Stats

_COUNTERS = {
    "prefilled_tokens": "Prompt tokens that the model evaluated.",
    "cached_tokens": "Prompt tokens found in the cache.",
    "restored_tokens": "Tokens read from the cache on disk.",
    "generated_tokens": "Tokens of replies.",
    "forced_tokens": "Tokens of replies that a grammar dictated.",
    "drafted_tokens": "Tokens guessed ahead.",
    "accepted_draft_tokens": "Tokens guessed right.",
    "forward_passes": "Batches evaluated.",
    "encoded_images": "Images that the vision encoder read.",
    "preemptions": "Requests set aside for lack of cache.",
}
_GAUGES = {
    "active_requests": "Requests in the engine, running or queued.",
    "queued_requests": "Requests waiting for the engine.",
    "cache_tokens_used": "Tokens in the cache.",
    "cache_tokens": "The size of the cache.",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, ["endpoint"], registry=registry, buckets=_SECONDS)

        self.first_part = histogram("apollia_http_first_byte_seconds", "Until a reply begins.")
        self.duration = histogram("apollia_http_duration_seconds", "Until a reply is complete.")
        self.requests = prometheus.Counter(
            "apollia_http_requests",
            "Requests by outcome; 499 is a client that left or stalled.",
            ["endpoint", "status"],
            registry=registry,
        )
        self.in_flight = prometheus.Gauge(
            "apollia_http_requests_in_flight", "Requests being read, queued or running.", registry=registry
        )

    def report(self, engines: Mapping[str, Stats]) -> Part:
        text = prometheus.generate_latest(self._registry) + prometheus.generate_latest(_Engines(engines))
        return Part(text, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True, slots=True)
class _Engines:
    by_replica: Mapping[str, Stats]

    def collect(self) -> Iterator[Metric]:
        labels = ["replica"] if any(self.by_replica) else []
        for kind, fields in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, meaning in fields.items():
                family = kind(f"apollia_{name}", meaning, labels=labels)
                for replica, stats in self.by_replica.items():
                    family.add_metric([replica], getattr(stats, name))
                yield family
