"""Assertions on what the cache does during a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from primcache.observe.listeners import Recording, record

_MOST_SHOWN = 5


@contextmanager
def expect_no_misses() -> Iterator[Recording]:
    """Raises AssertionError, with the report, after a block with a miss or a dynamic bypass."""
    with record() as recording:
        yield recording
    events = recording.events
    missed = [event for event in events if event.outcome == "miss" or event.reason == "dynamic"]
    if missed:
        lines = [
            f"  {event.op} {event.outcome}:{event.reason} at {event.site}: {event.detail}"
            for event in missed[:_MOST_SHOWN]
        ]
        heading = f"expected no cache miss, got {len(missed)} in {len(events)} calls, first:"
        raise AssertionError("\n".join([heading, *lines, "", str(recording.report())]))
