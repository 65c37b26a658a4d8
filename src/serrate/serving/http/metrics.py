"""The figures that `GET /metrics` gives, summed over all of a server's workers."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from serrate.objectives.unknown import Tally
from serrate.serving.http.workers import METRICS_FOLDER


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "serrate", "registry": self._registry}
        if METRICS_FOLDER in os.environ:  # Each worker counts in a mapped file, and reads them all.
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
            ours["registry"] = None
        else:
            prometheus.ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Any:
            return cache(prometheus.Counter(name, meaning, labels, **ours).labels)

        def gauge(name: str, meaning: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(name, meaning, labels, multiprocess_mode="livesum", **ours)

        self._answered = counter("requests", "Requests answered.", "status")
        self._seconds = prometheus.Histogram(
            "request_seconds", "Time to answer.", buckets=[2**n / 4000 for n in range(16)], **ours
        )
        self._batches = prometheus.Histogram(
            "batch_rows", "Rows scored at once.", buckets=[2**n for n in range(15)], **ours
        )
        self._absent = counter("absent_fields", "Rows scored without a field.", "field")
        self._values = counter("feature_values", "Values looked up.", "feature", "version")
        self._unknown = counter("unknown_values", "Values with no row.", "feature", "version")
        self.in_hand = gauge("queue_requests", "Requests in hand.")
        self.refused = gauge("versions_refused", "Versions passed over, summed over the workers.")

    def answered(self, status: int, seconds: float) -> None:
        self._answered(status).inc()
        self._seconds.observe(seconds)

    def scored(self, version: str, rows: int, absent: Mapping[str, int], tally: Tally) -> None:
        self._batches.observe(rows)
        for name, count in absent.items():
            self._absent(name).inc(count)
        for feature, unknown, values in tally:
            misses = self._unknown(feature, version)
            self._values(feature, version).inc(values)
            if unknown:
                misses.inc(unknown)

    def text(self, version: str) -> bytes:
        """With each feature's share of unknown values under this version."""
        return prometheus.generate_latest(_WithShares(self._registry, version))


class _WithShares:
    def __init__(self, registry: prometheus.CollectorRegistry, version: str) -> None:
        self._registry, self._label = registry, version

    def collect(self) -> Iterator[Metric]:
        counts = defaultdict[str, dict[str, float]](dict)
        for family in self._registry.collect():
            yield family
            for sample in family.samples:
                if sample.labels.get("version") == self._label and "feature" in sample.labels:
                    counts[sample.name][sample.labels["feature"]] = sample.value
        meaning = "The share of each feature's values that the version in use had no row for."
        shares = GaugeMetricFamily("serrate_unknown_share", meaning, labels=["feature"])
        for feature, values in counts["serrate_feature_values_total"].items():
            unknown = counts["serrate_unknown_values_total"].get(feature, 0)
            shares.add_metric([feature], unknown / max(values, 1))
        yield shares
