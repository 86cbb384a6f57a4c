import itertools
import os
from collections import Counter

import pytest
import torch
from support.processes import run_python

import primcache
from primcache.core import native

LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"
ZEROS = torch.zeros(100_000)


@pytest.fixture(autouse=True, params=["onednn", "fastest"])
def route(request, fresh_state):
    primcache.configure(route=request.param)
    return request.param


def outcomes(shapes):
    with primcache.record() as recording:
        for rows, length in shapes:
            primcache.softmax(ZEROS[: rows * length].view(rows, length))
    return [
        f"bypass:{event.reason}" if event.outcome == "bypass" else event.outcome
        for event in recording.events
    ]


def rows_of(lengths):
    return [(2, length) for length in lengths]


@pytest.mark.heavy
@pytest.mark.parametrize("warmed", [True, False])
def test_new_shapes_leave_the_hot_ones_of_their_family_in_the_cache(warmed):
    primcache.configure(capacity=128)
    hot = rows_of(range(2, 66))
    fresh = itertools.product(range(3, 53), range(2, 102))
    if warmed:
        outcomes(hot * 2)
    seen = outcomes(itertools.chain.from_iterable(zip(itertools.cycle(hot), fresh)))
    assert len(seen) == 10_000
    assert seen[1::2].count("bypass:dynamic") >= 0.95 * 5000
    settled = seen[0 if warmed else 4 * len(hot) :: 2]
    assert settled.count("hit") >= 0.99 * len(settled)


@pytest.mark.parametrize(("count", "rounds"), [(100, 4), (20, 100)])
def test_recurring_shapes_hit_from_the_third_round(count, rounds):
    primcache.configure(capacity=128)
    assert set(outcomes(rows_of(range(2, 2 + count)) * rounds)[2 * count :]) == {"hit"}


def test_a_cycle_one_longer_than_the_cache_is_reported_as_evicted():
    primcache.configure(capacity=19, bypass_dynamic="never")
    outcomes(rows_of(range(2, 22)))
    with primcache.record() as recording:
        outcomes(rows_of(range(2, 22)) * 2)
    assert {(event.outcome, event.reason) for event in recording.events} == {("miss", "evicted")}


def test_a_request_that_repeats_its_shape_in_every_layer_counts_once():
    seen = outcomes(shape for shape in rows_of(range(2, 102)) for _ in range(12))
    assert set(seen[12 * 32 :]) == {"bypass:dynamic"}


def test_a_shape_that_stays_is_admitted_after_all():
    outcomes(rows_of(range(2, 102)))
    seen = outcomes([(2, 500)] * 600)
    assert seen[0] == "bypass:dynamic"
    assert set(seen[300:]) == {"hit"}


def test_one_dynamic_family_leaves_the_others_alone():
    assert outcomes(rows_of(range(2, 102)))[-1] == "bypass:dynamic"
    with primcache.record() as recording:
        primcache.log_softmax(torch.zeros(2, 500))
    assert recording.events[0].outcome == "miss"


def test_detection_can_be_turned_off_and_is_forgotten_by_clear():
    with primcache.override(bypass_dynamic="never"):
        assert Counter(outcomes(rows_of(range(2, 102)))) == {"miss": 100}
    primcache.clear()
    assert outcomes([(2, 500)]) == ["miss"]


def test_without_either_cache_nothing_is_held():
    primcache.configure(capacity=0, onednn_capacity=0)
    held = len(native._kernels_in_use)
    assert set(outcomes(rows_of(range(2, 2002)))) == {"bypass:disabled"}
    assert primcache.stats().entries == 0
    assert native.onednn_capacity() == 0
    assert len(native._kernels_in_use) <= held


@pytest.mark.heavy
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's /proc")
def test_resident_memory_is_level_over_shapes_that_never_repeat(route):
    # The table of signatures fills and is emptied every 8,192 shapes, and memory rises and falls
    # with it. So this compares the peaks of whole rounds. A leaked plan would weigh some kilobytes.
    count = 100_000 if LONG else 8_200
    finished = run_python(
        f"""
        import itertools, re, torch, primcache
        primcache.configure(route={route!r}, onednn_capacity={None if LONG else 16})
        torch.set_num_threads(1)
        zeros = torch.zeros(200_000)
        shapes = itertools.product(range(1, 400), range(2, 400))
        for count in (8_200, {count}):
            for rows, length in itertools.islice(shapes, count):
                primcache.softmax(zeros[: rows * length].view(rows, length))
            print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
        assert primcache.stats().bypasses["dynamic"] > {count}
        """
    )
    before, after = map(int, finished.stdout.split())
    assert after - before < (16 if LONG else 4) * 2**10
