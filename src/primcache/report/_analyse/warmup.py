"""Whether misses die down as a log goes on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from primcache.report._tally import Cache, Stream, Timeline

_WARM_UP_SHARE = 2 / 3
_LEAST_LATE_LINES = 5
_STRAY_MISSES_PER_LINE = 0.002
_LONGER_THAN_ANY_PASS = 20_000
"""Lines. One pass of ResNet-50 prints about 400."""
_CURVE_STEPS = 50


@dataclass(frozen=True)
class Tail:
    """The last third of each process's lines."""

    lines: int
    misses: int

    @property
    def is_quiet(self) -> bool:
        stray = self.lines * _STRAY_MISSES_PER_LINE
        return self.lines >= _LEAST_LATE_LINES and self.misses <= stray


def new_keys_in_tail(cache: Cache) -> Tail:
    """Late first builds or, in a log that shows no builds, late first executions."""
    if cache.create_ms or cache.lookups:
        return _tail(cache, lambda stream: [stream.first_builds])
    return _tail(cache, lambda stream: [stream.first_executions])


def misses_in_tail(cache: Cache) -> Tail:
    return _tail(cache, lambda stream: [stream.first_builds, stream.rebuilds])


def warm_up_state(cache: Cache, has_cause: bool) -> str:
    """``settled``, ``continuing``, ``too-short``, or ``unknown`` if the level hides the answer.

    A first pass through a model misses until its last layer, so late misses count as continuing
    only when a finding explains them (`has_cause`) or the log is longer than any one pass.
    """
    # primcache's header gives its level, and a run of bypasses alone has no lookups at any level.
    if cache.hides_hits or not (cache.lookups or cache.create_ms or cache.layer == "primcache"):
        return "unknown"
    tail = misses_in_tail(cache)
    if tail.is_quiet:
        return "settled"
    longest = max(stream.position for stream in cache.streams)
    return "continuing" if has_cause or longest > _LONGER_THAN_ANY_PASS else "too-short"


def miss_curve(cache: Cache) -> list[list[int]]:
    """Pairs of a percentage of the run and the misses up to there, processes side by side."""
    timelines = [
        (stream.position, timeline)
        for stream in cache.streams
        for timeline in (stream.first_builds, stream.rebuilds)
    ]
    total = sum(timeline.since(0) for _, timeline in timelines)
    return [
        [percent, total - sum(line.since(length * percent / 100) for length, line in timelines)]
        for percent in range(0, 101, 100 // _CURVE_STEPS)
    ]


def _tail(cache: Cache, timelines: Callable[[Stream], list[Timeline]]) -> Tail:
    lines = misses = 0
    for stream in cache.streams:
        start = int(stream.position * _WARM_UP_SHARE)
        lines += stream.position - start
        misses += sum(timeline.since(start) for timeline in timelines(stream))
    return Tail(lines, misses)
