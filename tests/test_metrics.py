import torch
from prometheus_client import CollectorRegistry, generate_latest

import primcache
from primcache.metrics import Collector


def test_each_scrape_reads_the_counters():
    registry = CollectorRegistry()
    registry.register(Collector())
    primcache.configure(capacity=1)
    for length in (2, 2, 3):
        primcache.softmax(torch.zeros(length))
    primcache.softmax_(torch.zeros(2))
    primcache.softmax(torch.zeros(0))
    primcache.configure(route="onednn")
    primcache.relu(torch.tensor([torch.nan, 1.0]))
    stats, read = primcache.stats(), registry.get_sample_value
    for outcome, reason, count in [
        ("hit", "", stats.hits),
        ("miss", "", stats.misses),
        ("bypass", "inplace", stats.bypasses["inplace"]),
        ("fallback", "empty", stats.fallbacks["empty"]),
    ]:
        assert read("primcache_calls_total", {"outcome": outcome, "reason": reason}) == count > 0
    assert read("primcache_evictions_total") == stats.evictions
    assert read("primcache_repairs_total") == stats.repairs > 0
    assert read("primcache_create_seconds_total") == stats.create_seconds
    assert b"primcache_entries 1.0" in generate_latest(registry)
