"""Tells a model's many shapes from an input whose size keeps changing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from primcache.report._analyse.finding import Finding, counted, duration, leading_sites, share
from primcache.report._analyse.shapes import onednn_shape, plan_shape
from primcache.report._analyse.warmup import new_keys_in_tail
from primcache.report._tally import Cache, Key

_MANY_SIZES = 8
"""More than one layer sees at a fixed input size: a feature pyramid shares weights over five."""
_MORE_THAN_A_MODEL_HAS = 200
_CHEAP_SHARE = 0.02
_COSTLY_WARM_UP_SHARE = 0.25


@dataclass
class _Family:
    primitive: str
    has_weights: bool
    arrivals: dict[tuple[tuple[str, int], ...], int] = field(default_factory=dict)
    """For each distinct size, the place of its first key among all keys."""
    keys: list[tuple[int, Key]] = field(default_factory=list)

    @property
    def start(self) -> int:
        return self.keys[0][0]

    def ranges(self) -> list[dict[str, Any]]:
        values: defaultdict[str, set[int]] = defaultdict(set)
        for sizes in self.arrivals:
            for name, size in sizes:
                values[name].add(size)
        return [
            {"name": name, "min": min(seen), "max": max(seen), "distinct": len(seen)}
            for name, seen in values.items()
            if len(seen) > 1
        ]


def dynamic_shapes(cache: Cache, detected: frozenset[str] = frozenset()) -> Iterator[Finding]:
    """At most one finding, since one changing input reaches every layer after it.

    `detected` names the operators that primcache itself found dynamic.
    """
    families = _families(cache)
    settled = new_keys_in_tail(cache).is_quiet and not cache.hides_hits
    varying = _varying(families, detected, settled)
    if not varying:
        return

    onset = min(list(family.arrivals.values())[1] for family in varying)
    affected = [
        key
        for family in families
        if len(family.arrivals) > 1
        for place, key in family.keys
        if place >= onset
    ]
    costs: defaultdict[str, float] = defaultdict(float)
    for key in affected:
        costs[key.primitive] += key.build_ms
    cost, total = sum(costs.values()), cache.create_ms + cache.exec_ms
    if settled and cost <= total * _COSTLY_WARM_UP_SHARE:
        return

    # Reorders only follow their neighbours. The earliest layer sees the input's own sizes.
    varying.sort(key=lambda f: (f.primitive == "reorder", -costs[f.primitive], f.start))
    lead = varying[0]
    ranges = lead.ranges()
    builds = 0 if _builds_nothing(cache, cost) else sum(key.builds for key in affected)
    summary = f"{lead.primitive} ran at {len(lead.arrivals):,} sizes: " + ", ".join(
        f"{each['name']} from {each['min']} to {each['max']}" for each in ranges
    )
    if builds:
        kinds = ", ".join(sorted(costs, key=lambda name: -costs[name]))
        summary += f". New sizes caused {counted(builds, 'build')} ({kinds})"
    yield Finding(
        "dynamic-shape",
        lead.primitive,
        summary + ".",
        _advice(cache, lead, cost, settled),
        cost,
        leading_sites(key.site for family in varying for _, key in family.keys),
        {"dimensions": ranges, "shapes": len(lead.arrivals), "builds": builds},
    )


def _families(cache: Cache) -> list[_Family]:
    shape_of = plan_shape if cache.layer == "primcache" else onednn_shape
    # A kernel with run-time dimensions executes at many sizes and is built once.
    only_built = bool(cache.lookups) or cache.layer == "primcache"
    families: dict[Hashable, _Family] = {}
    for place, key in enumerate(cache.keys.values()):
        if only_built and not key.builds:
            continue
        shape = shape_of(key)
        family = families.get(shape.family)
        if family is None:
            family = families[shape.family] = _Family(key.primitive, shape.has_weights)
        family.arrivals.setdefault(shape.sizes, place)
        family.keys.append((place, key))
    return list(families.values())


def _varying(families: list[_Family], detected: frozenset[str], settled: bool) -> list[_Family]:
    layers = [family for family in families if family.has_weights]
    # When most layers change size together, a few sizes are evidence enough.
    few = 3 if len(layers) >= _MANY_SIZES else 4
    together = 2 * sum(len(layer.arrivals) >= few for layer in layers) > len(layers)
    enough = few if together and not settled else _MANY_SIZES
    # Until its last layer has appeared, a model brings new shapes at any input size.
    model_seen = max((layer.start for layer in layers), default=-1)

    def varies(family: _Family) -> bool:
        sizes = len(family.arrivals)
        if family.primitive in detected and sizes > 1:
            return True
        if family.has_weights:
            return sizes >= enough
        late = sum(place > model_seen for place in family.arrivals.values())
        return late >= _MANY_SIZES or sizes >= _MORE_THAN_A_MODEL_HAS

    return [family for family in families if varies(family)]


def _builds_nothing(cache: Cache, cost: float) -> bool:
    """primcache times every build, and gives 0 for a plan that takes its sizes at run time."""
    return cache.layer == "primcache" and not cost


def _advice(cache: Cache, lead: _Family, cost: float, settled: bool) -> str:
    if _builds_nothing(cache, cost):
        return "Leave it: these kernels take their sizes at run time, so a new size costs nothing."
    if settled:
        how = ", within primcache.warming_up()" if cache.layer == "primcache" else ""
        return (
            "New sizes stopped arriving, so each process pays this once. To keep it out of the "
            f"first requests, run each size at start-up{how}."
        )
    total = cache.create_ms + cache.exec_ms
    if cache.exec_ms and cache.create_ms and cost < total * _CHEAP_SHARE:
        return (
            f"Leave it: these builds take {share(cost, total)} of the time, and padding would "
            "probably cost more than that."
        )
    names = [each["name"] for each in lead.ranges()]
    is_convolution = "conv" in lead.primitive
    if names == ["batch"] or (is_convolution and all(name.endswith(" dim 0") for name in names)):
        change = "pad batches to a few fixed sizes, such as powers of two"
    elif is_convolution or {"height", "width"} & set(names):
        change = f"resize or pad inputs to a few fixed values of {' and '.join(names)}"
    else:
        change = "pad inputs to a few fixed sizes (in a tokenizer, pad_to_multiple_of=16)"
    # Padding also grows the work that the log doesn't show, such as MKL's matrix products.
    price = f"about {duration(cost / (len(lead.arrivals) - 1))}" if cost else "a round of builds"
    return (
        f"Each new size costs {price}, at any cache capacity. If padding would add less than that "
        f"to the whole model's call, {change}."
    )
