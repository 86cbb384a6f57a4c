"""Adds to a report the calls for which a full recording has only totals."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from primcache.observe.events import Totals
from primcache.report._analyse.finding import Finding, counted, duration


def add_omitted(figures: dict[str, Any], omitted: Totals) -> None:
    """The layer's totals then cover every call. Work beyond the limit is a finding of its own."""
    fallbacks = omitted.count("fallback")
    sums = {
        "executions": omitted.calls - fallbacks,
        "hits": omitted.count("hit"),
        "misses": omitted.count("miss"),
        "repeated_misses": omitted.outcomes["miss", "evicted"],
        "bypasses": omitted.count("bypass"),
        "fallbacks": fallbacks,
        "evictions": omitted.evictions,
        "create_ms": omitted.create_ms,
        "exec_ms": omitted.exec_ms,
        "pack_ms": omitted.pack_ms,
        "repairs": omitted.repairs,
    }
    for name, value in sums.items():
        figures["primcache"][name] = round(figures["primcache"][name] + value, 6)
    figures["omitted_calls"] = omitted.calls

    calls = counted(omitted.calls, "call")
    work = omitted.create_ms + omitted.pack_ms
    if not (work or fallbacks or omitted.repairs):
        figures["verdict"].append(
            f"The recording was full for {calls} more, which built, packed and repaired nothing, "
            "and never fell back."
        )
        return
    for cache in figures["caches"]:
        cache["warm_up"] = "unknown"
    summary = (
        f"The recording was full for {calls}, which took {duration(omitted.create_ms)} building "
        f"and {duration(omitted.pack_ms)} packing, with {counted(fallbacks, 'fallback')} and "
        f"{counted(omitted.repairs, 'repair')}."
    )
    figures["verdict"] = [f"{summary} Other findings are on the calls before those."]
    advice = "To learn why, record with limit=None, or keep a log with PRIMCACHE_VERBOSE=2."
    finding = asdict(Finding("omitted-calls", "", summary, advice, round(work, 6)))
    del finding["facts"]
    figures["findings"].append({**finding, "layer": "primcache", "cache": "primcache"})
    figures["findings"].sort(key=lambda each: -each["cost_ms"])
