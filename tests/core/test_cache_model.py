"""The cache against a list that anyone can follow."""

from collections import Counter

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support.pointwise import plain_call

import primcache


class CacheModel(RuleBasedStateMachine):
    """Too few shapes to look dynamic: detection has its own tests."""

    def __init__(self):
        super().__init__()
        self.settings = {"bypass_inplace": "calls", "bypass_dynamic": "auto"}
        self.oldest_first = []
        self.ever_cached = set()
        self.counts = Counter()
        primcache.clear()
        self.start = primcache.stats()

    def trim(self):
        while len(self.oldest_first) > self.capacity:
            del self.oldest_first[0]
            self.counts["evictions"] += 1

    def expect(self, key, in_place):
        rule = self.settings["bypass_inplace"]
        if self.capacity == 0:
            return "bypass", "disabled"
        if rule == "ops" or (rule == "calls" and in_place):
            return "bypass", "inplace"
        if self.settings["bypass_dynamic"] == "always":
            return "bypass", "dynamic"
        if key in self.oldest_first:
            self.oldest_first.remove(key)
            self.oldest_first.append(key)
            return "hit", None
        reason = "evicted" if key in self.ever_cached else "new"
        self.ever_cached.add(key)
        self.oldest_first.append(key)
        self.trim()
        return "miss", reason

    @initialize(capacity=st.integers(1, 4), route=st.sampled_from(["onednn", "fastest"]))
    def begin(self, capacity, route):
        self.route = route
        self.resize(capacity)

    @rule(
        calls=st.lists(
            st.tuples(
                st.sampled_from(["softmax", "add"]),
                st.integers(2, 4),
                st.sampled_from([False, False, False, True]),
            ),
            min_size=1,
            max_size=8,
        )
    )
    def call(self, calls):
        for name, length, in_place in calls:
            call = plain_call(name, torch.randn(2, length), torch.randn(2, length))
            answer = call.answer()
            with primcache.override(route=self.route, **self.settings), primcache.record() as seen:
                answer.check(call.in_place() if in_place else call.run())
            (event,) = seen.events
            outcome, reason = self.expect((name, length), in_place)
            assert event.outcome == outcome
            assert event.reason in (("cold", "shape") if reason == "new" else (reason,))
            self.counts[reason if outcome == "bypass" else outcome] += 1

    @rule()
    def fall_back(self):
        primcache.softmax(torch.zeros(2, dtype=torch.float64))
        self.counts["fallback"] += 1

    @rule(capacity=st.integers(0, 5))
    def resize(self, capacity):
        primcache.configure(capacity=capacity)
        self.capacity = capacity
        self.trim()

    @rule(
        inplace=st.sampled_from(["calls", "calls", "never", "ops"]),
        dynamic=st.sampled_from(["auto", "auto", "never", "always"]),
    )
    def choose_bypasses(self, inplace, dynamic):
        self.settings = {"bypass_inplace": inplace, "bypass_dynamic": dynamic}

    @rule()
    def clear(self):
        primcache.clear()
        self.oldest_first.clear()
        self.ever_cached.clear()

    @invariant()
    def counters_agree(self):
        stats, counts = primcache.stats() - self.start, self.counts
        assert stats.entries == len(self.oldest_first)
        assert (stats.hits, stats.misses) == (counts["hit"], counts["miss"])
        assert stats.evictions == counts["evictions"]
        assert stats.fallbacks["dtype"] == counts["fallback"]
        for reason in ("disabled", "inplace", "dynamic"):
            assert stats.bypasses[reason] == counts[reason]
        assert stats.calls == counts.total() - counts["evictions"]


TestCacheModel = CacheModel.TestCase
