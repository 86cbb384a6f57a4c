"""The record of one operator call, and its spelling as verbose lines. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["hit", "miss", "bypass", "fallback"]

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


def format_line(name: str, event: Event, pid: int, milliseconds: float) -> str:
    """One verbose line in the order of `LINE_FIELDS`; `urllib.parse.unquote` reads a field."""
    texts = (event.op, event.reason or "", event.impl, event.operands, event.attributes)
    fields = (name, *texts, str(event.threads), event.key, event.detail, event.site, str(pid))
    body = ",".join(field.translate(_ESCAPES) for field in fields)
    return f"{LINE_PREFIX},{body},{milliseconds:.6f}\n"
