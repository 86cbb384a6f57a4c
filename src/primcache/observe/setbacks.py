"""What keeps a service from running warm, and shows in no call's event."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from primcache.observe.recording import lock

Kind = Literal["trace", "gradient"]
"""Dynamo has made a new graph, or a layer has left its weight unpacked for autograd."""
Tally = dict[Kind, Counter[str]]
"""How often each kind happened, by place."""

_tallies: dict[int, Tally] = {}


def note(kind: Kind, place: Callable[[], str]) -> None:
    """Calls `place` only if someone is counting."""
    if _tallies:
        found = place()
        with lock:
            for tally in _tallies.values():
                tally[kind][found] += 1


@contextmanager
def counted() -> Iterator[Tally]:
    """Those of every thread during the block."""
    tally: Tally = {"trace": Counter(), "gradient": Counter()}
    with lock:
        _tallies[id(tally)] = tally
    try:
        yield tally
    finally:
        with lock:
            del _tallies[id(tally)]
