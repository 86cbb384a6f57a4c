"""Many threads share the cache while another keeps clearing and reconfiguring it."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.workload import mixed_calls

import primcache
from primcache.core import settings

THREADS = 8
SETTINGS = {
    "capacity": (0, 4, 64, 1024, 1024),
    "onednn_capacity": (0, 16, None, None, None),
    "bypass_inplace": ("calls", "calls", "ops", "never"),
    "bypass_dynamic": ("auto", "auto", "always", "never"),
    "route": ("fastest", "onednn"),
}


def wrong_results(calls, count, seed):
    chosen = random.Random(seed).choices(calls, k=count)
    return Counter(call.name for call in chosen if not call.is_right())


def meddle(stop):
    """Returns how many changes it made."""
    generator = random.Random(0)
    changes = 0
    before = primcache.stats()
    while not stop.wait(0.01):
        if generator.random() < 0.1:
            primcache.clear()
        else:
            name = generator.choice(list(SETTINGS))
            primcache.configure(**{name: generator.choice(SETTINGS[name])})
        now = primcache.stats()
        step = now - before
        assert min(step.hits, step.misses, step.evictions, *step.bypasses.values()) >= 0, step
        assert now.entries <= settings.process.capacity
        before = now
        changes += 1
    return changes


@pytest.mark.parametrize("total", [24_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_racing_calls_are_right_and_each_is_counted_once(total):
    # The last is large enough for its kernels to use OpenMP's threads.
    calls = [call for rows in (2, 3, 5, 8, 13, 21, 34, 400) for call in mixed_calls(rows)]
    stop = threading.Event()
    before = primcache.stats()
    with ThreadPoolExecutor(THREADS + 1) as pool:
        meddler = pool.submit(meddle, stop)
        workers = [pool.submit(wrong_results, calls, total // THREADS, n) for n in range(THREADS)]
        try:
            wrong = sum((worker.result() for worker in workers), Counter())
        finally:
            stop.set()
    counted = primcache.stats() - before

    assert not wrong
    assert meddler.result() >= 20
    assert counted.calls == total
    assert not counted.fallbacks
    assert min(counted.hits, counted.evictions, counted.bypasses["inplace"]) > 0, counted
    assert counted.evictions + counted.entries <= counted.misses
