"""Keys built more than once, and the capacity that would have held them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from math import ceil

from primcache.report._analyse.finding import Finding, counted, leading_sites
from primcache.report._tally import Cache

# A oneDNN primitive may hold a nested one, which takes an entry and prints no line.
_HEADROOM = {"onednn": 2.0, "primcache": 1.25}
_CAPACITY_STEP = 8
_DEFAULT_CAPACITY = 1024
_LEAST_EXPLAINED_SHARE = 0.5
_CURVE_GROWTH = 1.1


def rebuilds(cache: Cache, setting: str) -> Iterator[Finding]:
    """A ``thrashing`` finding if eviction explains the rebuilds, else ``repeated-builds``.

    `setting` is the environment variable that sizes this cache.
    """
    if not cache.rebuild_depths:
        return
    primitive = _most_rebuilt(cache)
    count = sum(cost.count for cost in cache.rebuild_depths.values())
    ms = sum(cost.ms for cost in cache.rebuild_depths.values())
    summary = f"{counted(len(cache.rebuilt_keys), 'key')} had to be built again, "
    summary += f"{counted(count, 'time')} in all"
    if cache.has_no_cache:
        advice = (
            "This build of oneDNN has no primitive cache. Use version 1.5 or later, where it is "
            "on by default, or keep the primitives in the program."
        )
        yield Finding("repeated-builds", primitive, summary + ".", advice, ms)
        return
    if cache.layer == "onednn" and not _eviction_explains(cache):
        summary += ", while keys used longer ago still hit: they were not evicted."
        advice = (
            "A larger cache won't help. Workers forked after oneDNN's first call each build their "
            "own, which is normal. In one process, keep the thread count fixed: it is part of "
            "the key, though no line shows it."
        )
        yield Finding("repeated-builds", primitive, summary, advice, ms)
        return

    sites = leading_sites(key.site for key, _ in cache.rebuilt_keys.most_common())
    if max(cache.rebuild_depths) == 0:
        advice = f"Raise {setting}. To learn how far, record from the program's start."
        summary += ", after an eviction that came before the first call seen here."
        facts = {"rebuilds": count, "setting": setting}
        yield Finding("thrashing", primitive, summary, advice, ms, sites, facts)
        return

    needed = _needed_capacity(cache)
    advised = ceil(needed * _HEADROOM[cache.layer] / _CAPACITY_STEP) * _CAPACITY_STEP
    advice = f"Set {setting}={advised}, which leaves headroom."
    if advised >= _DEFAULT_CAPACITY:
        advice += " Each entry holds memory: if that is short, use fewer distinct shapes instead."
    else:
        advice += f" The default, {_DEFAULT_CAPACITY}, would do too."
        if cache.layer == "onednn":
            advice += (
                " If it was never lowered, the cause is one that the log can't show: a change of "
                "thread count, or workers forked after oneDNN's first call."
            )
    yield Finding(
        "thrashing",
        primitive,
        f"{summary}, after eviction. A capacity of {needed:,} would have held them.",
        advice,
        ms,
        sites,
        {
            "rebuilds": count,
            "needed_capacity": needed,
            "advised_capacity": advised,
            "setting": setting,
        },
    )


def hit_rate_curve(cache: Cache) -> list[list[float]]:
    """Pairs of a capacity and the hit rate that an LRU of that size gives on this log."""
    if not cache.lookups or cache.hides_hits:
        return []
    reuses = cache.hit_depths + Counter({d: c.count for d, c in cache.rebuild_depths.items()})
    # Depth 0 is a key from before the log began: a hit stays one, a rebuild can't be placed.
    hits = cache.hit_depths[0]
    deepest = max(reuses, default=0)
    curve: list[list[float]] = []
    for capacity in range(1, 2 * max(deepest, 1) + 1):
        hits += reuses[capacity]
        if not curve or capacity >= curve[-1][0] * _CURVE_GROWTH or capacity == deepest:
            curve.append([capacity, round(hits / cache.lookups, 4)])
    return curve


def _most_rebuilt(cache: Cache) -> str:
    counts: Counter[str] = Counter()
    for key, count in cache.rebuilt_keys.items():
        counts[key.primitive] += count
    return max(counts, key=lambda name: (name != "reorder", counts[name]))


def _eviction_explains(cache: Cache) -> bool:
    """Whether some capacity parts the hits, below it, from most of the rebuilds, above it.

    oneDNN prints neither evictions nor its capacity, so that is all there is to go by.
    """
    total = sum(cost.count for cost in cache.rebuild_depths.values())
    if any(stream.processes > 1 for stream in cache.streams):
        # Interleaving blurs the depths, and each process's own first build is set aside already.
        return True
    contradictions = fewest = sum(n for depth, n in cache.hit_depths.items() if depth)
    for depth in sorted((cache.hit_depths.keys() | cache.rebuild_depths.keys()) - {0}):
        contradictions -= cache.hit_depths[depth]
        if depth in cache.rebuild_depths:
            contradictions += cache.rebuild_depths[depth].count
        fewest = min(fewest, contradictions)
    return fewest <= total * (1 - _LEAST_EXPLAINED_SHARE)


def _needed_capacity(cache: Cache) -> int:
    blurred = any(stream.processes > 1 for stream in cache.streams)
    if blurred or cache.hides_hits:
        # The order of use is incomplete; room for every key is enough in any order.
        return max(len(stream.stack) for stream in cache.streams)
    return max(cache.rebuild_depths)
