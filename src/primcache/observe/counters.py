"""The public snapshot of the cache's counters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


class Reasons(Mapping[str, int]):
    """Read-only counts by reason. A reason that never occurred reads as 0."""

    def __init__(self, counts: Mapping[str, int]) -> None:
        self._counts = {reason: count for reason, count in counts.items() if count}

    def __getitem__(self, reason: str) -> int:
        return self._counts.get(reason, 0)

    def __contains__(self, reason: object) -> bool:
        return reason in self._counts

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __hash__(self) -> int:
        return hash(frozenset(self._counts.items()))

    def __repr__(self) -> str:
        return repr(self._counts)


def _difference(later: Mapping[str, int], earlier: Mapping[str, int]) -> Reasons:
    return Reasons({reason: later[reason] - earlier[reason] for reason in (*later, *earlier)})


@dataclass(frozen=True)
class Stats:
    """The counters at one moment. ``after - before`` is what happened in between."""

    calls: int
    """Hits, misses, bypasses and fallbacks together. A call that is refused counts nowhere."""
    hits: int
    misses: int
    evictions: int
    """Plans pushed out by a miss or a smaller capacity. `clear` adds none."""
    entries: int
    """Plans in the LRU now; a difference keeps the later figure."""
    create_seconds: float
    """Time spent building plans, for misses and bypasses alike."""
    bypasses: Mapping[str, int]
    fallbacks: Mapping[str, int]
    repairs: int = 0
    """Calls in which torch recomputed special values. Each also has its usual outcome."""

    def __sub__(self, earlier: Stats) -> Stats:
        if not isinstance(earlier, Stats):
            return NotImplemented
        return Stats(
            calls=self.calls - earlier.calls,
            hits=self.hits - earlier.hits,
            misses=self.misses - earlier.misses,
            evictions=self.evictions - earlier.evictions,
            entries=self.entries,
            create_seconds=self.create_seconds - earlier.create_seconds,
            bypasses=_difference(self.bypasses, earlier.bypasses),
            fallbacks=_difference(self.fallbacks, earlier.fallbacks),
            repairs=self.repairs - earlier.repairs,
        )


@dataclass(frozen=True, slots=True)
class Entry:
    """A plan in the LRU, spelled as in the `Event` of the call that entered it."""

    op: str
    operands: str
    attributes: str
    impl: str
    key: str
    hits: int
    """Since it entered."""
    create_ms: float
    """0 for a kernel that needs no building."""
