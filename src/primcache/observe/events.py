"""The record of one operator call, and its spelling as verbose lines. Imports no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Outcome = Literal["hit", "miss", "bypass", "fallback"]

FALLBACK_REASONS = (
    "dtype",
    "device",
    "layout",
    "subclass",
    "empty",
    "too-large",
    "reference-kernel",
    "unimplemented",
    "tracing",
    "autograd",
    "slower",
    "no-library",
)

PIPE_VARIABLE = "PRIMCACHE_RUN_PIPE"
"""Names the pipe on which ``primcache run`` listens for the lines that would go to stderr."""
LINE_PREFIX = "primcache_verbose,v1"
LINE_FIELDS = (
    "event",
    "op",
    "reason",
    "implementation",
    "operands",
    "attributes",
    "threads",
    "key",
    "detail",
    "site",
    "pid",
    "time_ms",
)
LINE_EVENTS: dict[Outcome, str] = {
    "hit": "create:cache_hit",
    "miss": "create:cache_miss",
    "bypass": "create:bypass",
    "fallback": "fallback",
}
PACK_DETAILS = {
    "first": "the weight's first use",
    "snapshot": "a new packed weight took the place of one that was dropped",
    "changed": "a model's weight took the place of one that was packed",
    "format": "the call needs another format than the weight had",
}

# Percent-encoding, where CSV would quote, keeps every line splittable on commas.
_ESCAPES = {code: f"%{code:02X}" for code in (*range(32), 127, ord(","), ord("%"))}


@dataclass(frozen=True, slots=True)
class Event:
    """What became of one operator call."""

    op: str
    outcome: Outcome
    reason: str | None = None
    """Why the call was not a hit; None for a hit."""
    detail: str = ""
    """The reason in full, such as ``input dim 1: 37 -> 41``."""
    impl: str = ""
    """oneDNN's name for its kernel, or ``primcache:NAME`` for ours; empty for a fallback."""
    site: str = ""
    """The caller's ``file:line``."""
    operands: str = ""
    """``name:dtype:shape:layout`` for each tensor as the caller gave it, space-separated."""
    attributes: str = ""
    """``name=value`` for each other argument, space-separated."""
    threads: int = 0
    key: str = ""
    """A digest of the cache key: equal for calls that share a plan; empty for a fallback."""
    create_ms: float = 0.0
    """Time to find or build the plan."""
    exec_ms: float = 0.0
    """Time to run the plan, or torch's time for a fallback."""
    evictions: int = 0
    """Plans that this call pushed out of the LRU."""
    pack_ms: float = 0.0
    """Time to pack the call's weight."""
    pack_reason: str = ""
    """Why it was packed: ``first``, ``snapshot``, ``changed`` or ``format``; else empty."""
    repair_ms: float = 0.0
    """Time that torch took to recompute special values; 0 unless it did."""

    @property
    def pack_detail(self) -> str:
        """`pack_reason` in full."""
        return PACK_DETAILS.get(self.pack_reason, "")


def _restore(event: Event, state: list[Any]) -> None:
    """A stored event may lack the later fields, which then take their defaults."""
    Event.__init__(event, *state)


# Early Pythons' dataclass would replace a method of this name.
Event.__setstate__ = _restore  # type: ignore[attr-defined]


@dataclass(slots=True)
class Totals:
    """Sums over calls, which take no more room as they grow."""

    outcomes: Counter[tuple[Outcome, str | None]] = field(default_factory=Counter)
    """Calls by outcome and reason."""
    create_ms: float = 0.0
    exec_ms: float = 0.0
    """Of the calls that ran a plan."""
    evictions: int = 0
    pack_ms: float = 0.0
    repairs: int = 0

    @property
    def calls(self) -> int:
        return self.outcomes.total()

    def count(self, outcome: Outcome) -> int:
        return sum(calls for (other, _), calls in self.outcomes.items() if other == outcome)

    def add(
        self,
        outcome: Outcome,
        reason: str | None,
        create_ms: float,
        exec_ms: float,
        evictions: int,
        pack_ms: float,
        repair_ms: float,
    ) -> None:
        self.outcomes[outcome, reason] += 1
        self.create_ms += create_ms
        self.exec_ms += 0.0 if outcome == "fallback" else exec_ms
        self.evictions += evictions
        self.pack_ms += pack_ms
        self.repairs += repair_ms > 0

    def copy(self) -> Totals:
        return replace(self, outcomes=self.outcomes.copy())


def format_lines(event: Event, pid: int, level: int) -> Iterator[str]:
    """The verbose lines of a call at level 1 or 2."""
    if event.outcome == "fallback":
        yield format_line("fallback", event, pid, event.exec_ms)
        return
    if level >= 2 or event.outcome != "hit":
        yield format_line(LINE_EVENTS[event.outcome], event, pid, event.create_ms)
    if event.pack_reason:
        packing = replace(event, reason=event.pack_reason, detail=event.pack_detail)
        yield format_line("pack", packing, pid, event.pack_ms)
    if level >= 2:
        yield format_line("exec", event, pid, event.exec_ms)
    if event.repair_ms:
        yield format_line("repair", replace(event, reason=None, detail=""), pid, event.repair_ms)


def format_line(name: str, event: Event, pid: int, milliseconds: float) -> str:
    """One verbose line in the order of `LINE_FIELDS`; `urllib.parse.unquote` reads a field."""
    texts = (event.op, event.reason or "", event.impl, event.operands, event.attributes)
    fields = (name, *texts, str(event.threads), event.key, event.detail, event.site, str(pid))
    body = ",".join(text.translate(_ESCAPES) for text in fields)
    return f"{LINE_PREFIX},{body},{milliseconds:.6f}\n"
