"""The LRU of plans, the policy that decides what enters it, and the counters."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from primcache.events import Outcome
from primcache.runtime import native, settings
from primcache.runtime.counters import Reasons, Stats
from primcache.runtime.history import Family, History
from primcache.runtime.recipe import Recipe
from primcache.runtime.settings import Settings

SPARE_PLANS = 32
"""Bypassed calls keep their latest plans beside the LRU, for the next layer of the same request."""

_NEIGHBOURS = 64
_WRITES_IN_PLACE = ("softmax", "activation", "elementwise")


@dataclass(slots=True)
class Resolution:
    """A plan, and how a call came by it."""

    plan: native.Plan
    outcome: Outcome
    reason: str | None = None
    """None for a hit, and for a miss on a new key, which `neighbours` explain."""
    seconds: float = 0.0
    evicted: Sequence[Recipe] = ()
    neighbours: Sequence[Recipe] = ()
    """For a bypass, which must cost little, this is no copy and may still grow."""


@dataclass(slots=True)
class _Entry:
    hit: Resolution
    family: Family
    recipe: Recipe


class PlanCache:
    """Thread-safe. Building holds `native.building` but not `lock`, so hits never wait for it."""

    def __init__(self, capacity: int) -> None:
        self.lock = threading.RLock()
        self._capacity = capacity
        # Least recently used first. A lookup in an LRUCache would be a tenth of a hit's time.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._spares: OrderedDict[str, native.Plan] = OrderedDict()
        self._history = History(capacity)
        self._neighbours: defaultdict[str, deque[Recipe]] = defaultdict(
            lambda: deque(maxlen=_NEIGHBOURS)
        )
        self._hits = self._misses = self._evictions = 0
        self._create_seconds = 0.0
        self._bypasses: defaultdict[str, int] = defaultdict(int)
        self._fallbacks: defaultdict[str, int] = defaultdict(int)

    def hit(self, key: str) -> Resolution | None:
        """Counts a hit if the LRU has the key."""
        with self.lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            self._hits += 1
            family = entry.family
            family.last_key = key
            family.calls_since_new += 1
            return entry.hit

    def spare_in_place(self, key: str, config: Settings) -> native.Plan | None:
        """Counts the bypass of an in-place call, if it is one and its plan is at hand."""
        with self.lock:
            spare = self._spares.get(key)
            if spare is None or config.bypass_inplace == "never":
                return None
            self._spares.move_to_end(key)
            self._bypasses["inplace"] += 1
            return spare

    def resolve(self, recipe: Recipe, in_place: bool, config: Settings) -> Resolution:
        """Finds or builds a call's plan, and counts the outcome. Raises `Unsupported`."""
        bypass = None
        if in_place or config.always_bypasses:
            bypass = _forced_bypass(recipe, in_place, config)
        key = recipe.key
        if bypass is None and (hit := self.hit(key)):
            return hit
        with self.lock:
            if bypass is None:
                admitted = self._history.admits(self._history.family(recipe.family), key)
                if not admitted and config.bypass_dynamic == "auto":
                    bypass = "dynamic"
            if bypass and (spare := self._spares.get(key)):
                self._spares.move_to_end(key)
                return self._bypass(recipe, spare, bypass, 0.0)
        return self._build(recipe, bypass)

    def _build(self, recipe: Recipe, bypass: str | None) -> Resolution:
        assert recipe.lowering.work is not None
        with native.building:
            with self.lock:
                if bypass is None and (hit := self.hit(recipe.key)):  # another thread was faster
                    return hit
                plan = self._spares.get(recipe.key)
            start = time.perf_counter()
            plan = plan or native.Plan(recipe.lowering.work.program())
            seconds = time.perf_counter() - start
            with self.lock:
                self._create_seconds += seconds
                if bypass is None and self._capacity:
                    return self._insert(recipe, plan, seconds)
                if self._capacity and settings.process.onednn_capacity != 0:
                    self._spares[recipe.key] = plan
                    if len(self._spares) > SPARE_PLANS:
                        self._spares.popitem(last=False)
                return self._bypass(recipe, plan, bypass or "disabled", seconds)

    def _bypass(self, recipe: Recipe, plan: native.Plan, reason: str, seconds: float) -> Resolution:
        self._bypasses[reason] += 1
        neighbours = self._meet(recipe) if reason == "dynamic" else ()
        return Resolution(plan, "bypass", reason, seconds, (), neighbours)

    def _insert(self, recipe: Recipe, plan: native.Plan, seconds: float) -> Resolution:
        self._misses += 1
        reason = "evicted" if self._history.was_cached(recipe.key) else None
        self._history.note_cached(recipe.key)
        self._spares.pop(recipe.key, None)
        family = self._history.family(recipe.family)
        self._entries[recipe.key] = _Entry(Resolution(plan, "hit"), family, recipe)
        return Resolution(plan, "miss", reason, seconds, self._trim(), tuple(self._meet(recipe)))

    def _meet(self, recipe: Recipe) -> Sequence[Recipe]:
        neighbours = self._neighbours[recipe.op.name]
        if not neighbours or neighbours[0] is not recipe:
            neighbours.appendleft(recipe)
        return neighbours

    def _trim(self) -> list[Recipe]:
        excess = len(self._entries) - self._capacity
        evicted = [self._entries.popitem(last=False)[1].recipe for _ in range(excess)]
        for recipe in evicted:
            self._history.note_cached(recipe.key)
        self._evictions += len(evicted)
        return evicted

    def count_fallback(self, reason: str) -> None:
        with self.lock:
            self._fallbacks[reason] += 1

    def resize(self, capacity: int) -> list[Recipe]:
        """Sets the capacity, drops the spare plans, and returns what was evicted."""
        with self.lock:
            if capacity != self._capacity:
                self._capacity = capacity
                self._history = self._history.resized(capacity)
            self._spares.clear()
            return self._trim()

    def clear(self) -> None:
        with self.lock:
            self._entries.clear()
            self._spares.clear()
            self._neighbours.clear()
            self._history = History(self._capacity)

    def stats(self) -> Stats:
        with self.lock:
            others = sum(self._bypasses.values()) + sum(self._fallbacks.values())
            return Stats(
                calls=self._hits + self._misses + others,
                hits=self._hits,
                misses=self._misses,
                evictions=self._evictions,
                entries=len(self._entries),
                create_seconds=self._create_seconds,
                bypasses=Reasons(self._bypasses),
                fallbacks=Reasons(self._fallbacks),
            )


def _forced_bypass(recipe: Recipe, in_place: bool, config: Settings) -> str | None:
    if not config.capacity:
        return "disabled"
    if in_place and config.bypass_inplace != "never":
        return "inplace"
    if config.bypass_inplace == "ops" and recipe.op.family in _WRITES_IN_PLACE:
        return "inplace"
    return "dynamic" if config.bypass_dynamic == "always" else None


plans = PlanCache(settings.process.capacity)
