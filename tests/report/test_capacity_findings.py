import random

import pytest
from support.verbose_logs import (
    BUILD_MS,
    call,
    conv,
    kinds,
    network,
    onednn_log,
    only,
    primcache_log,
    read_log,
)

from primcache import report
from primcache.report._tally import LruStack

CYCLE = [conv(width) for width in range(10, 30)]


def interleaved(*logs):
    return [line for lines in zip(*logs, strict=True) for line in lines]


@pytest.mark.parametrize("capacity", [0, 5, 19])
def test_a_cycle_larger_than_the_cache_thrashes(tmp_path, capacity):
    figures = read_log(tmp_path, onednn_log(CYCLE * 4, capacity=capacity)).to_dict()
    assert kinds(figures) == ["thrashing"]
    finding = figures["findings"][0]
    assert (figures["onednn"]["repeated_misses"], finding["cost_ms"]) == (60, 60 * BUILD_MS)
    assert finding["needed_capacity"] == 20 < finding["advised_capacity"]
    assert f"ONEDNN_PRIMITIVE_CACHE_CAPACITY={finding['advised_capacity']}" in finding["advice"]
    assert figures["caches"][0]["warm_up"] == "continuing"


@pytest.mark.parametrize(
    ("dialect", "setting"),
    [("1.5", "DNNL_PRIMITIVE_CACHE_CAPACITY"), ("3.2", "PRIMCACHE_ONEDNN_CAPACITY")],
)
def test_the_advice_names_the_setting_of_that_library(tmp_path, dialect, setting):
    log = primcache_log([]) + onednn_log(CYCLE * 3, capacity=5, dialect=dialect)
    assert only(read_log(tmp_path, log).to_dict(), "thrashing")["setting"] == setting


def test_the_replay_agrees_with_a_real_lru_at_every_capacity(tmp_path):
    calls = random.Random(1).choices(CYCLE, weights=range(1, 21), k=400)
    figures = read_log(tmp_path, onednn_log(calls, capacity=6)).to_dict()

    def hits(capacity):
        return sum("cache_hit" in line for line in onednn_log(calls, capacity=capacity))

    curve = figures["caches"][0]["hit_rate_by_capacity"]
    assert len(curve) > 10
    assert curve == [[capacity, round(hits(capacity) / 400, 4)] for capacity, _ in curve]
    needed = only(figures, "thrashing")["needed_capacity"]
    assert hits(needed - 1) < hits(needed) == hits(10_000)


def test_workers_repeat_each_others_misses_without_thrashing(tmp_path):
    worker = onednn_log(list(network(64)) * 3)
    for logs in ([interleaved(worker, worker, worker)], [worker * 3], [worker] * 3):
        figures = read_log(tmp_path, *logs).to_dict()
        assert kinds(figures) == []
        assert (figures["onednn"]["processes"], figures["onednn"]["repeated_misses"]) == (3, 0)
        assert figures["caches"][0]["warm_up"] == "settled"


def test_workers_that_do_thrash_are_found(tmp_path):
    worker = onednn_log(CYCLE * 4, capacity=5)
    finding = only(read_log(tmp_path, interleaved(worker, worker)).to_dict(), "thrashing")
    assert (finding["rebuilds"], finding["needed_capacity"]) == (120, 20)


def test_rebuilds_among_older_hits_are_not_evictions(tmp_path):
    worker = onednn_log(CYCLE * 4, header=False)
    assert kinds(read_log(tmp_path, interleaved(worker, worker)).to_dict()) == ["repeated-builds"]


def test_primcache_keeps_forked_workers_apart_in_both_layers(tmp_path):
    events = [call("miss", "cold"), *[call("hit")] * 9]
    log = onednn_log([], dialect="3.2")
    for pid in (1, 2, 3):
        log += primcache_log(events, pid=pid) + onednn_log(CYCLE[:1], dialect="3.2", header=False)
    figures = read_log(tmp_path, log).to_dict()
    assert (figures["primcache"]["processes"], figures["primcache"]["repeated_misses"]) == (3, 0)
    assert kinds(figures) == []


@pytest.mark.parametrize("level", [1, 2])
def test_primcache_thrashing_names_its_own_setting(tmp_path, level):
    reasons = ["shape", "evicted", "evicted"]
    events = [call("miss", reason, length=length) for reason in reasons for length in range(6)]
    finding = only(read_log(tmp_path, primcache_log(events, level=level)).to_dict(), "thrashing")
    assert (finding["rebuilds"], finding["needed_capacity"]) == (12, 6)
    assert "PRIMCACHE_CAPACITY=8" in finding["advice"]


def test_a_miss_after_clear_is_repeated_but_not_thrashing():
    figures = report.from_events([call("miss", "cold"), call("miss", "cold")]).to_dict()
    assert (figures["primcache"]["repeated_misses"], kinds(figures)) == (1, [])


def test_a_recording_that_starts_warm_advises_no_smaller_cache():
    events = [call("miss", "evicted", length=length) for length in range(3)]
    finding = only(report.from_events(events).to_dict(), "thrashing")
    assert "advised_capacity" not in finding
    assert "PRIMCACHE_CAPACITY" in finding["advice"]


def test_the_replay_is_exact_for_many_thousands_of_keys():
    stack, order, draw = LruStack(), [], random.Random(2)
    for key in [*range(5000), *range(5000), *(draw.randrange(6000) for _ in range(5000))]:
        depth = 0
        if key in order:
            depth = len(order) - order.index(key)
            order.remove(key)
        order.append(key)
        assert stack.touch(key) == depth
