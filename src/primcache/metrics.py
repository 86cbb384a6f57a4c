"""The cache's counters for Prometheus. Needs the ``prometheus`` extra."""

from __future__ import annotations

from collections.abc import Iterator

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError("primcache.metrics needs an extra: pip install prometheus-client") from error

from primcache.pytorch.control import stats

__all__ = ["Collector"]


class Collector(registry.Collector):
    """Reads `primcache.stats` at each scrape: ``REGISTRY.register(Collector())``."""

    def collect(self) -> Iterator[Metric]:
        now = stats()
        calls = CounterMetricFamily(
            "primcache_calls", "Operator calls by outcome.", labels=["outcome", "reason"]
        )
        calls.add_metric(["hit", ""], now.hits)
        calls.add_metric(["miss", ""], now.misses)
        for outcome, counts in (("bypass", now.bypasses), ("fallback", now.fallbacks)):
            for reason, count in counts.items():
                calls.add_metric([outcome, reason], count)
        yield calls
        yield CounterMetricFamily("primcache_evictions", "Plans evicted.", now.evictions)
        yield CounterMetricFamily(
            "primcache_create_seconds", "Time spent building plans.", now.create_seconds
        )
        yield CounterMetricFamily(
            "primcache_repairs", "Calls in which torch recomputed special values.", now.repairs
        )
        yield GaugeMetricFamily("primcache_entries", "Plans in the LRU.", now.entries)
