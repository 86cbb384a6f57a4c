"""Geometry of the page's two line charts. The template draws them as SVG."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, floor, log2, log10
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 58.0, 462.0, 12.0, 222.0
_STEPS = 4


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[tuple[int, str, str]]
    """For each cache: its place in the report, which picks the colour; its name; SVG points."""


def misses_chart(caches: list[dict[str, Any]]) -> Chart:
    most = max((cache["misses_over_time"][-1][1] for cache in caches), default=0)
    step = _round_step(most / _STEPS)
    top = step * max(1, ceil(most / step))
    return Chart(
        "Misses over time",
        "A running total: it goes flat once the cache is warm.",
        "share of the run's calls",
        [(_x(percent / 100), f"{percent}%") for percent in range(0, 101, 25)],
        [(_y(count / top), f"{count:,}") for count in range(0, top + 1, step)],
        _series(caches if most else [], "misses_over_time", lambda x, y: (x / 100, y / top)),
    )


def capacity_chart(caches: list[dict[str, Any]]) -> Chart:
    field = "hit_rate_by_capacity"
    largest = max((cache[field][-1][0] for cache in caches if cache[field]), default=2)
    doublings = ceil(log2(largest))
    powers = range(0, doublings + 1, ceil(doublings / 7))
    return Chart(
        "Hit rate against capacity",
        "The log replayed through an LRU cache of each size.",
        "capacity (entries)",
        [(_x(power / doublings), f"{2**power:,}") for power in powers],
        [(_y(percent / 100), f"{percent}%") for percent in range(0, 101, 25)],
        _series(caches, field, lambda x, y: (log2(x) / doublings, y)),
    )


def _series(
    caches: list[dict[str, Any]], field: str, scale: Callable[[float, float], tuple[float, float]]
) -> list[tuple[int, str, str]]:
    series = []
    for place, cache in enumerate(caches):
        if points := [scale(x, y) for x, y in cache[field]]:
            points.append((1.0, points[-1][1]))
            series.append((place, cache["name"], " ".join(f"{_x(x)},{_y(y)}" for x, y in points)))
    return series


def _round_step(least: float) -> int:
    """The smallest of 1, 2, 5, 10, 20... that is at least `least`."""
    magnitude: int = 10 ** floor(log10(max(least, 1)))
    return next(magnitude * digit for digit in (1, 2, 5, 10) if magnitude * digit >= least)


def _x(fraction: float) -> float:
    return round(LEFT + fraction * (RIGHT - LEFT), 1)


def _y(fraction: float) -> float:
    return round(BOTTOM - fraction * (BOTTOM - TOP), 1)
