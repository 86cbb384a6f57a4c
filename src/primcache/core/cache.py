"""The LRU of plans, and the one owner of all that the cache remembers.

Hits and bypasses are decided and counted in ``native/runtime/policy.cpp``, and don't come here
unless a plan is needed. They leave marks, which are replayed before the order matters.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from primcache.core import heap, native, settings
from primcache.core.binding import Binding
from primcache.core.errors import Unsupported
from primcache.core.front import front
from primcache.observe import extras, listeners, misses
from primcache.observe.calls import call_site
from primcache.observe.counters import Entry, Reasons, Stats
from primcache.observe.events import Outcome
from primcache.observe.recording import Why

SPARE_PLANS = 32
"""Bypassed calls keep their latest plans beside the LRU, for the next layer of the same request."""

OUTCOMES: Sequence[tuple[Outcome, str | None]] = (
    ("hit", None),
    ("miss", None),
    *(("bypass", reason) for reason in ("inplace", "dynamic", "disabled")),
)
_HIT, _MISS, _INPLACE, _DYNAMIC, _DISABLED = range(len(OUTCOMES))
_DETAILS = {
    "inplace": "the call writes in place",
    "disabled": "capacity is 0",
    "evicted": "built before, and since pushed out of the LRU",
}
_NEIGHBOURS = 64


class Supply(NamedTuple):
    """A plan for the native route, and what it took to get it."""

    plan: native.Plan
    outcome: int
    seconds: float = 0.0
    """Of building, within the call."""
    earlier_seconds: float = 0.0
    """Of choosing its kernels, when its binding was made."""
    was_evicted: bool = False
    evicted: Sequence[Binding] = ()
    neighbours: Sequence[Binding] = ()


class _Entry(NamedTuple):
    plan: native.Plan
    binding: Binding
    seconds: float
    """That its plan took to build."""


def _explain(binding: Binding, neighbours: Sequence[Binding]) -> tuple[str, str]:
    known = (neighbour.describe() for neighbour in neighbours)
    return misses.explain(binding.describe(), known, binding.is_same_with)


class PlanCache:
    """Thread-safe. Changes hold `native.building`, for which hits never wait."""

    def __init__(self) -> None:
        self._signatures = 0
        self._entries: LRUCache[bytes, _Entry] = LRUCache(settings.process.capacity)
        self._spares: LRUCache[bytes, _Entry] = LRUCache(SPARE_PLANS)
        self._is_changing = False
        self._neighbours: defaultdict[str, deque[Binding]] = defaultdict(
            lambda: deque(maxlen=_NEIGHBOURS)
        )
        self._evictions = 0
        self._repairs = 0
        self._create_seconds = 0.0
        self._fallbacks: Counter[str] = Counter()

    def supply(self, binding: Binding, outcome: int) -> Supply:
        """The plan for a miss, or for a bypass that has none at hand."""
        key = binding.key
        with native.building:
            with self._changing():
                if entry := self._entries.get(key):  # another thread was faster
                    front.lodge(key, binding.family, entry.plan, False)
            if entry:
                return Supply(entry.plan, _HIT if outcome == _MISS else outcome)
            built = self._spare_or_build(binding)
            with self._changing():
                if outcome == _MISS and self._entries.maxsize:
                    return self._insert(binding, built)
                if self._entries.maxsize and settings.process.onednn_capacity != 0:
                    self._drop_spares_down_to(self._spares.maxsize - 1)
                    self._spares[key] = self._entry(binding, built)
                    front.lodge(key, binding.family, built.plan, True)
            neighbours = self._meet(binding) if outcome == _DYNAMIC else ()
            outcome = _DISABLED if outcome == _MISS else outcome
            return built._replace(outcome=outcome, neighbours=neighbours)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Brings the order up to date, for a change of the tables.

        An interrupt can leave them half changed, or at odds with the native index. The next change
        then starts from an empty cache.
        """
        if self._is_changing:
            self._forget_plans()
        self._is_changing = True
        for key in front.take_marks():
            if self._entries.get(key) is None:
                self._spares.get(key)
        yield
        self._is_changing = False

    def _forget_plans(self) -> None:
        self._is_changing = True
        front.clear()
        self._entries, self._spares = LRUCache(self._entries.maxsize), LRUCache(SPARE_PLANS)
        self._is_changing = False

    def _spare_or_build(self, binding: Binding) -> Supply:
        if binding.sizeless_plan:
            return Supply(binding.sizeless_plan, _MISS)
        builds_nothing = all(map(native.is_compiled, binding.solution.steps.primitives))
        start = time.perf_counter()
        try:
            spare = self._spares.get(binding.key)
            plan = spare.plan if spare else native.Plan(binding.solution.steps)
        except Unsupported:
            # oneDNN chose a kernel that it can't build. The next binding will hear so at once.
            self.forget_signatures()
            raise
        if builds_nothing:  # its kernels are our own, or other plans have them
            return Supply(plan, _MISS)
        built = Supply(plan, _MISS, time.perf_counter() - start, binding.choosing_seconds)
        binding.choosing_seconds = 0.0
        self._create_seconds += built.seconds + built.earlier_seconds
        return built

    def _entry(self, binding: Binding, built: Supply) -> _Entry:
        """It takes the place of any spare one."""
        spare = self._spares.pop(binding.key, None)
        seconds = spare.seconds if spare else built.seconds + built.earlier_seconds
        return _Entry(built.plan, binding, seconds)

    def _insert(self, binding: Binding, built: Supply) -> Supply:
        evicted = self._evict_down_to(self._entries.maxsize - 1)
        self._entries[binding.key] = self._entry(binding, built)
        was_evicted = front.lodge(binding.key, binding.family, built.plan, False)
        neighbours = self._meet(binding)
        return built._replace(was_evicted=was_evicted, evicted=evicted, neighbours=neighbours)

    def _evict_down_to(self, count: float) -> list[Binding]:
        evicted = []
        while len(self._entries) > count:
            key, entry = self._entries.popitem()
            front.evict(key)
            evicted.append(entry.binding)
        self._evictions += len(evicted)
        return evicted

    def _drop_spares_down_to(self, count: float) -> None:
        while len(self._spares) > count:
            front.evict(self._spares.popitem()[0])

    def _meet(self, binding: Binding) -> Sequence[Binding]:
        """The operator's latest new calls, to explain this one by."""
        neighbours = self._neighbours[binding.signature.op.name]
        earlier = tuple(neighbours)
        if not earlier or earlier[0] is not binding:
            neighbours.appendleft(binding)
        return earlier

    def publish(
        self, binding: Binding, index: int, supply: Supply | None, seconds: float, site: str | None
    ) -> None:
        """Tells the listeners of a call that ran a plan, and took `seconds` in all."""
        outcome, reason = OUTCOMES[index]
        call, create_ms, evicted = binding.describe, 0.0, []
        if supply:
            reason = "evicted" if supply.was_evicted else reason
            create_ms = (supply.seconds + supply.earlier_seconds) * 1e3
            seconds = max(seconds - supply.seconds, 0.0)
            evicted = [each.describe() for each in supply.evicted]
        why = "" if index == _HIT else self._why(binding, reason, supply)
        packing = repair = extras.NONE
        if extras.waiting:
            packing, repair = extras.claim(binding.solution.format), extras.claim(call())
        site, exec_ms, evictions = site or call_site(), seconds * 1e3, len(evicted)
        note = call, outcome, reason, why, site, create_ms, exec_ms, evictions, packing, repair
        listeners.publish(note, evicted)

    def _why(self, binding: Binding, reason: str | None, supply: Supply | None) -> Why:
        is_by_operator = reason == "inplace" and settings.current().bypass_inplace == "ops"
        if is_by_operator and binding.signature.op.has_inplace_form:
            return "bypass_inplace is 'ops'"
        if reason in _DETAILS:
            return _DETAILS[reason]
        return partial(_explain, binding, supply.neighbours if supply else self._meet(binding))

    def count_fallback(self, reason: str) -> None:
        with listeners.lock:
            self._fallbacks[reason] += 1

    def count_repair(self) -> None:
        with listeners.lock:
            self._repairs += 1

    def note_signature(self) -> None:
        """Bounds what is kept of signatures. Starting afresh keeps hits free of bookkeeping."""
        self._signatures += 1
        if self._signatures > max(8192, 4 * self._entries.maxsize):
            self.forget_signatures()
            heap.trim()

    def forget_signatures(self) -> None:
        front.forget_signatures()
        self._signatures = 0

    def resize(self, capacity: int) -> None:
        """Sets the capacity, evicts what no longer fits, and drops the spare plans."""
        with native.building, self._changing():
            evicted = self._evict_down_to(capacity)
            self._drop_spares_down_to(0)
            resized: LRUCache[bytes, _Entry] = LRUCache(capacity)
            resized.update([self._entries.popitem() for _ in range(len(self._entries))])
            self._entries = resized
        listeners.publish(None, [each.describe() for each in evicted])

    def clear(self) -> None:
        with native.building:
            self._forget_plans()
            self._neighbours.clear()
            self.forget_signatures()
            native.forget_kernels()

    def entries(self) -> list[Entry]:
        with native.building, self._changing():
            used = front.list_cached()
            # Reading an entry moves it to the front, so the least recent is read first.
            held = [(self._entries[key], hits) for key, hits in used]
        listed = []
        for entry, hits in reversed(held):
            call = entry.binding.describe().event("miss")
            facts = call.op, call.operands, call.attributes, entry.binding.impl, call.key
            listed.append(Entry(*facts, hits, entry.seconds * 1e3))
        return listed

    def stats(self) -> Stats:
        with listeners.lock:
            counts, fallbacks = front.counts(), Reasons(self._fallbacks)
        bypasses = {
            OUTCOMES[index][1] or "": counts[index] for index in range(_INPLACE, len(counts))
        }
        return Stats(
            calls=sum(counts) + sum(fallbacks.values()),
            hits=counts[_HIT],
            misses=counts[_MISS],
            evictions=self._evictions,
            entries=len(self._entries),
            create_seconds=self._create_seconds,
            bypasses=Reasons(bypasses),
            fallbacks=fallbacks,
            repairs=self._repairs,
        )


plans = PlanCache()
