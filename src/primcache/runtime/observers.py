"""Hands each event to whoever listens: the verbose log and open recordings."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from primcache.events import Event
from primcache.runtime import library, settings
from primcache.runtime.describe import eviction_event
from primcache.runtime.recipe import Recipe
from primcache.runtime.verbose import VerboseLog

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
listening = False
"""Calls read this, and make no event while it is false."""

_recordings: list[Recording] = []
_log: VerboseLog | None = None


def _update() -> None:
    global listening
    listening = bool(_recordings or _log)


def open_log(config: settings.Settings) -> None:
    """Starts the log that `config` asks for. If that fails, the current one stays."""
    global _log
    log = VerboseLog(config) if config.verbose else None
    with lock:
        if _log is not None:
            _log.close()
        _log = log
        _update()


def publish(event: Event | None, evicted: Sequence[Recipe] = ()) -> None:
    if _log is not None:
        library.loaded()  # for the header; loading takes a lock that must not nest inside ours
    with lock:
        if event is not None:
            for recording in _recordings:
                recording.events.append(event)
        if _log is not None:
            _log.write(event, [eviction_event(recipe) for recipe in evicted])


@contextmanager
def record() -> Iterator[Recording]:
    """Collects one `Event` for each call that any thread makes during the block."""
    recording = Recording()
    with lock:
        _recordings.append(recording)
        _update()
    try:
        yield recording
    finally:
        with lock:
            _recordings.remove(recording)
            _update()


open_log(settings.process)
