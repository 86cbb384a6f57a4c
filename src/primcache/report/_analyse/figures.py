"""Puts a log's totals, verdict and findings together as the report's JSON."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

from primcache.report._analyse.building import (
    BUILD_KINDS,
    bypass_findings,
    repacking_findings,
    repair_findings,
    unexplained_building,
)
from primcache.report._analyse.capacity import hit_rate_curve, rebuilds
from primcache.report._analyse.causes import cause_findings, cause_rows
from primcache.report._analyse.dynamic import dynamic_shapes
from primcache.report._analyse.failures import failures, is_distorted
from primcache.report._analyse.finding import Finding
from primcache.report._analyse.kernels import plain_weights, reference_kernels, reorders
from primcache.report._analyse.verdict import notes, verdict
from primcache.report._analyse.warmup import (
    miss_curve,
    misses_in_tail,
    new_keys_in_tail,
    warm_up_state,
)
from primcache.report._read.log import Log
from primcache.report._read.onednn import OneDnnLog
from primcache.report._read.plans import PlanLog
from primcache.report._tally import Cache

FORMAT_VERSION = 1
_SEEN_FROM_ABOVE = ("dynamic-shape", "inplace-bypass", "dynamic-bypass")


def figures(log: Log, wall_ms: float | None = None) -> dict[str, Any]:
    """Everything a report says, as plain data. `wall_ms` is known when the program was run."""
    plan_findings = _plan_findings(log.plans)
    explained = any(finding.kind in _SEEN_FROM_ABOVE for finding in plan_findings)
    analysed = [(log.plans.cache, log.plans.cache.name, plan_findings, plan_findings)]
    for cache in log.onednn.caches.values():
        is_primcaches = cache.version in log.plans.onednn_versions
        found = shown = _onednn_findings(cache, log.plans if is_primcaches else None)
        if is_primcaches and explained:
            # The same builds, seen from below: primcache's finding has the caller's shapes.
            shown = [finding for finding in found if finding.kind != "dynamic-shape"]
        name = f"{cache.name} under primcache" if is_primcaches else cache.name
        analysed.append((cache, name, found, shown))

    if any(map(is_distorted, log.sources)):
        analysed = []

    findings = [_finding(each, cache, name) for cache, name, _, shown in analysed for each in shown]
    result: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "onednn": _onednn_totals(log.onednn) if log.onednn_lines else None,
        "primcache": _plan_totals(log.plans) if log.plan_lines else None,
        "caches": [_cache(cache, name, found) for cache, name, found, _ in analysed if cache.keys],
        "findings": sorted(findings, key=lambda finding: -finding["cost_ms"]),
        "wall_ms": wall_ms,
        "unreadable_lines": log.unreadable_lines,
        "first_unreadable": asdict(log.first_unreadable) if log.first_unreadable else None,
        "unreadable_times": (log.onednn.counts + log.plans.counts)["unreadable_times"],
        "long_lines": log.long_lines,
        "omitted_calls": 0,
        "failures": failures(log),
    }
    result["verdict"] = verdict(result)
    result["notes"] = notes(log, result["unreadable_times"])
    return result


def _plan_findings(plans: PlanLog) -> list[Finding]:
    detected = frozenset(op for _, op, reason in plans.causes if reason == "dynamic")
    found = [
        *dynamic_shapes(plans.cache, detected),
        *rebuilds(plans.cache, "PRIMCACHE_CAPACITY"),
        *cause_findings(plans),
        *bypass_findings(plans),
        *repacking_findings(plans),
        *repair_findings(plans),
        *plain_weights(plans.cache),
    ]
    return found + unexplained_building(plans.cache, found)


def _onednn_findings(cache: Cache, plans: PlanLog | None) -> list[Finding]:
    """`plans` is given for the oneDNN that primcache itself calls."""
    is_primcaches = plans is not None
    if is_primcaches:
        setting = "PRIMCACHE_ONEDNN_CAPACITY"
    elif cache.version.startswith(("1.", "2.0.", "2.1.", "2.2.", "2.3.", "2.4.")):
        setting = "DNNL_PRIMITIVE_CACHE_CAPACITY"
    else:
        setting = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
    found = list(dynamic_shapes(cache))
    # A forked child prints primcache's header again, but not oneDNN's.
    if plans is None or max(cache.rebuilt_keys.values(), default=0) >= len(plans.cache.streams):
        found += rebuilds(cache, setting)
    past_first_pass = bool(found) or new_keys_in_tail(cache).is_quiet
    found += [*reference_kernels(cache), *reorders(cache, is_primcaches, past_first_pass)]
    if not is_primcaches:
        found += unexplained_building(cache, found)
    if cache.executions and not cache.lookups:
        summary = "The log shows executions but no creations, so hits and misses are unknown."
        advice = (
            "Run again with ONEDNN_VERBOSE=2 (DNNL_VERBOSE=2 before oneDNN 2.5, MKLDNN_VERBOSE=2 "
            "before 1.1), or with `primcache run`."
        )
        found.append(Finding("no-cache-lines", "", summary, advice, 0.0))
    return found


def _finding(finding: Finding, cache: Cache, name: str) -> dict[str, Any]:
    fields = asdict(finding)
    fields.update(fields.pop("facts"), cost_ms=round(finding.cost_ms, 6))
    return {**fields, "layer": cache.layer, "cache": name}


def _totals(caches: list[Cache]) -> dict[str, Any]:
    return {
        "executions": sum(cache.executions for cache in caches),
        "hits": sum(cache.hits for cache in caches),
        "partial_hits": sum(cache.partial_hits for cache in caches),
        "misses": sum(cache.misses for cache in caches),
        "repeated_misses": sum(cache.repeated_misses for cache in caches),
        "create_ms": round(sum((cache.create_ms for cache in caches), 0.0), 6),
        "exec_ms": round(sum((cache.exec_ms for cache in caches), 0.0), 6),
        "processes": max((sum(s.processes for s in cache.streams) for cache in caches), default=0),
    }


def _cache(cache: Cache, name: str, findings: list[Finding]) -> dict[str, Any]:
    has_cause = any(finding.kind in BUILD_KINDS for finding in findings)
    return {
        "name": name,
        "layer": cache.layer,
        **_totals([cache]),
        "warm_up": warm_up_state(cache, has_cause),
        "late_misses": misses_in_tail(cache).misses,
        "misses_over_time": miss_curve(cache),
        "hit_rate_by_capacity": hit_rate_curve(cache),
    }


def _onednn_totals(onednn: OneDnnLog) -> dict[str, Any]:
    graph = None
    if onednn.graph:
        hits, misses, runs = (onednn.graph[kind] for kind in ("hits", "misses", "executions"))
        graph = {
            "hits": hits.count,
            "misses": misses.count,
            "executions": runs.count,
            "compile_ms": round(hits.ms + misses.ms, 6),
            "exec_ms": round(runs.ms, 6),
        }
    return {
        **_totals(list(onednn.caches.values())),
        "nested_creations": onednn.counts["nested_creations"],
        "errors": onednn.counts["errors"],
        "graph": graph,
    }


def _plan_totals(plans: PlanLog) -> dict[str, Any]:
    calls: Counter[str] = Counter()
    for (outcome, _, _), cause in plans.causes.items():
        calls[outcome] += cause.cost.count
    return {
        **_totals([plans.cache]),
        "bypasses": calls["bypass"],
        "fallbacks": calls["fallback"],
        "evictions": plans.counts["evictions"],
        "pack_ms": round(sum((each.cost.ms for each in plans.packings.values()), 0.0), 6),
        "repairs": sum(each.cost.count for each in plans.repairs.values()),
        "causes": cause_rows(plans),
    }
