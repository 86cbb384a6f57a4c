"""Tells shapes that recur from shapes that keep being new, in bounded memory."""

from __future__ import annotations

from collections.abc import Hashable

from cachetools import LRUCache

NEW_SHAPES_ADMITTED = 32
"""A family is dynamic once it has brought this many new shapes."""
CALLS_TO_SETTLE = 4096
"""After this many calls without a new shape, a family starts counting afresh."""
REPEATS_TO_RECUR = 256
"""Consecutive calls count once (a request repeats its shape in every layer) up to this many."""


class Family:
    """Calls that differ only in their activations' sizes and strides."""

    __slots__ = ("calls_since_new", "last_key", "new_shapes")

    def __init__(self) -> None:
        self.last_key = ""
        self.new_shapes = 0
        self.calls_since_new = 0


class History:
    """Not thread-safe: the cache's lock covers it."""

    def __init__(self, capacity: int) -> None:
        self._families: LRUCache[Hashable, Family] = LRUCache(max(1024, capacity))
        self._was_cached: LRUCache[str, bool] = LRUCache(max(8192, 4 * capacity))

    def resized(self, capacity: int) -> History:
        history = History(capacity)
        history._families.update(self._families)
        history._was_cached.update(self._was_cached)
        return history

    def family(self, name: Hashable) -> Family:
        try:
            return self._families[name]
        except KeyError:
            family = self._families[name] = Family()
            return family

    def admits(self, family: Family, key: str) -> bool:
        """Notes a call whose key is not in the LRU, and says whether it deserves a place there."""
        follows_itself = family.last_key == key
        family.last_key = key
        family.calls_since_new += 1
        if self._was_cached.get(key) is None:
            self._was_cached[key] = False
            if family.calls_since_new > CALLS_TO_SETTLE:
                family.new_shapes = 0
            family.new_shapes += 1
            family.calls_since_new = 0
        elif not follows_itself or family.calls_since_new >= REPEATS_TO_RECUR:
            return True
        return family.new_shapes <= NEW_SHAPES_ADMITTED or self._was_cached[key]

    def was_cached(self, key: str) -> bool:
        return self._was_cached.get(key, False)

    def note_cached(self, key: str) -> None:
        self._was_cached[key] = True
