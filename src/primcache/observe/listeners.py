"""Hands each event to whoever listens: the verbose log and open recordings."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from primcache.observe.events import Event
from primcache.observe.verbose import VerboseLog

if TYPE_CHECKING:
    from primcache.report import Report


class Recording:
    """The calls of every thread during a `record` block."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def report(self) -> Report:
        """What the events add up to, with advice."""
        from primcache.report import from_events

        return from_events(list(self.events))


lock: threading.RLock = threading.RLock()
active: list[Recording | VerboseLog] = []
"""The native route holds this very list, and makes no event while it is empty."""


def replace_log(log: VerboseLog | None) -> None:
    with lock:
        replaced = [each for each in active if isinstance(each, VerboseLog)]
        active[:] = [each for each in (*active, log) if each and each not in replaced]
        for each in replaced:
            each.close()


def publish(event: Event | None, evicted: Sequence[Event] = ()) -> None:
    with lock:
        for listener in active:
            if isinstance(listener, VerboseLog):
                listener.write(event, evicted)
            elif event is not None:
                listener.events.append(event)


@contextmanager
def record() -> Iterator[Recording]:
    """Collects one `Event` for each call that any thread makes during the block."""
    recording = Recording()
    with lock:
        active.append(recording)
    try:
        yield recording
    finally:
        with lock:
            active.remove(recording)
