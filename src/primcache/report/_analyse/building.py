"""Findings on work that a warm program would not do: rebuilding, packing and repairing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from primcache.report._analyse.causes import sites_of
from primcache.report._analyse.finding import Finding, counted, duration, leading_sites, share
from primcache.report._analyse.warmup import misses_in_tail, warm_up_state
from primcache.report._read.plans import Cause, PlanLog
from primcache.report._tally import Cache

BUILD_KINDS = frozenset(
    {
        *("dynamic-shape", "thrashing", "repeated-builds", "changing-key"),
        *("inplace-bypass", "dynamic-bypass", "cache-disabled"),
    }
)
"""The kinds of finding that explain builds."""

_LEAST_REPEATS = 3
_LONG_RUN_CALLS = 200
_LONG_RUN_BUILD_MS = 10.0
_LARGE_SHARE = 0.25
_REPACKING_ADVICE = {
    "snapshot": "Call primcache.pack(weight) once, and keep what it returns.",
    "changed": (
        "Leave the weights unchanged between calls. While they must change, "
        "primcache.restore(model) spares the packing."
    ),
    "format": (
        "A packed weight holds one format for each thread count. Keep it to one kind of call, or "
        "pack a copy for each kind."
    ),
}


def bypass_findings(plans: PlanLog) -> Iterator[Finding]:
    """Bypassed calls that built what the LRU would have kept."""
    for (op, reason), cause in plans.rebuilding_bypasses.items():
        if reason == "disabled" or cause.cost.count < _LEAST_REPEATS:
            continue
        setting = f"bypass_{reason}"
        why = cause.detail if reason == "inplace" else "their shapes count as dynamic"
        yield Finding(
            f"{reason}-bypass",
            op,
            f"{counted(cause.cost.count, 'call')} of {op} built a plan again, since they bypass "
            f"the cache ({why}).",
            f'Set PRIMCACHE_{setting.upper()}=never, or primcache.configure({setting}="never"), '
            "so that these plans are kept. The results stay the same.",
            cause.cost.ms,
            sites_of(cause),
            {
                "calls": cause.cost.count,
                "setting": f"PRIMCACHE_{setting.upper()}",
                "value": "never",
            },
        )


def repacking_findings(plans: PlanLog) -> Iterator[Finding]:
    """Weights that were packed more than twice over, as no change of model explains."""
    repeated: dict[tuple[str, str], Cause] = {}
    for (op, weight, reason), cause in plans.packings.items():
        first = plans.packings.get((op, weight, "first"))
        least = max(_LEAST_REPEATS, 2 * first.cost.count if first else 0)
        if reason in _REPACKING_ADVICE and cause.cost.count >= least:
            repeated.setdefault((op, reason), Cause(cause.detail)).absorb(cause)
    for (op, reason), cause in repeated.items():
        yield Finding(
            "repacking",
            op,
            f"{counted(cause.cost.count, 'call')} of {op} packed a weight again: {cause.detail}.",
            _REPACKING_ADVICE[reason],
            cause.cost.ms,
            sites_of(cause),
            {"reason": reason, "calls": cause.cost.count},
        )


def repair_findings(plans: PlanLog) -> Iterator[Finding]:
    for op, cause in plans.repairs.items():
        yield Finding(
            "repairs",
            op,
            f"torch recomputed {counted(cause.cost.count, 'call')} of {op} after the kernel had "
            "run, because of special values.",
            "The results are right, but each was computed twice. Keep NaN, infinities and extreme "
            "magnitudes out of the operands, for example with torch.nan_to_num and clamp.",
            cause.cost.ms,
            sites_of(cause),
            {"calls": cause.cost.count},
        )


def unexplained_building(cache: Cache, found: Sequence[Finding]) -> list[Finding]:
    """A finding if building took a large share of a long run, and `found` doesn't say why."""
    building, total = cache.create_ms, cache.create_ms + cache.exec_ms
    explained = sum(finding.cost_ms for finding in found if finding.kind in BUILD_KINDS)
    is_long = cache.executions >= _LONG_RUN_CALLS and building >= _LONG_RUN_BUILD_MS
    # oneDNN's log of a few passes through a model has as many lines as a long run.
    if cache.layer == "onednn" and warm_up_state(cache, has_cause=False) != "continuing":
        is_long = False
    if not is_long or building <= total * _LARGE_SHARE or explained >= building * _LARGE_SHARE:
        return []
    keys = sorted(cache.keys.values(), key=lambda key: -key.build_ms)
    builds = sum(key.builds for key in keys)
    advice = "Run each kind of call once at start-up"
    advice += ", within primcache.warming_up()." if cache.layer == "primcache" else "."
    if not misses_in_tail(cache).is_quiet:
        advice += " Builds went on to the end: if new kinds never stop, keep to fewer shapes."
    summary = (
        f"Building took {duration(building)}, {share(building, total)} of the time, with "
        f"{counted(builds, 'first build')}."
    )
    sites = leading_sites(key.site for key in keys)
    cost = building - explained
    return [
        Finding("building", keys[0].primitive, summary, advice, cost, sites, {"builds": builds})
    ]
