"""Listing the LRU, and filling it in one pass."""

import dataclasses

import pytest
import torch
from support.outcomes import on_route

import primcache

ROUTES = pytest.mark.parametrize("route", ["fastest", "onednn"])


def outcomes_of(lengths):
    with primcache.record() as recording:
        for length in lengths:
            primcache.softmax(torch.ones(2, length))
    return [event.outcome for event in recording.events]


def listed():
    return [(int(it.operands.split(":")[2][2:]), it.hits) for it in primcache.entries()]


@ROUTES
def test_entries_are_most_recent_first_with_their_hits(route):
    with on_route(route):
        outcomes_of([3, 4, 5, 3, 3, 4, 6])
        primcache.softmax_(torch.ones(2, 3))
        primcache.softmax_(torch.ones(2, 9))
    assert listed() == [(6, 0), (4, 1), (3, 2), (5, 0)]
    assert primcache.stats().entries == 4


@ROUTES
def test_an_entry_is_spelled_as_its_miss(route):
    with on_route(route), primcache.record() as recording:
        primcache.softmax(torch.ones(2, 3))
    (entry,), (event,) = primcache.entries(), recording.events
    for name in ("op", "operands", "attributes", "impl", "key"):
        assert getattr(entry, name) == getattr(event, name) != ""
    assert entry.create_ms == pytest.approx(event.create_ms)
    assert (entry.create_ms > 0) == (entry.impl != "primcache:softmax") == (route == "onednn")
    with pytest.raises(dataclasses.FrozenInstanceError):
        entry.hits = 7


def test_looking_changes_neither_the_counts_nor_the_next_eviction():
    primcache.configure(capacity=3)
    outcomes_of([3, 4, 5, 3])
    before = primcache.stats()
    assert primcache.entries() == primcache.entries()
    assert primcache.stats() == before
    outcomes_of([6])
    assert listed() == [(6, 0), (3, 1), (5, 0)]
    primcache.configure(capacity=2)
    assert listed() == [(6, 0), (3, 1)]
    primcache.clear()
    assert primcache.entries() == []


@ROUTES
@pytest.mark.parametrize("bypass_dynamic", ["auto", "always"])
def test_one_pass_warms_every_shape(route, bypass_dynamic):
    lengths = range(2, 60)
    with on_route(route):
        with primcache.override(bypass_dynamic=bypass_dynamic), primcache.warming_up():
            assert set(outcomes_of(lengths)) == {"miss"}
        assert set(outcomes_of(lengths)) == {"hit"}
        assert outcomes_of([99]) == ["bypass"]
