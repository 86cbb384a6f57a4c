"""Hands each call to whoever listens: the verbose log and open recordings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from primcache.observe import extras
from primcache.observe.blocks import block
from primcache.observe.calls import Call
from primcache.observe.recording import DEFAULT_LIMIT, Note, event_of
from primcache.observe.recording import Recording as Recording
from primcache.observe.recording import lock as lock
from primcache.observe.verbose import VerboseLog

active: list[Recording | VerboseLog] = []
"""The native route holds this very list, and publishes nothing while it is empty."""


def replace_log(log: VerboseLog | None) -> None:
    with lock:
        if log in active:
            return
        replaced = [each for each in active if isinstance(each, VerboseLog)]
        _listen([each for each in (*active, log) if each and each not in replaced])
        for each in replaced:
            each.close()


def _listen(listeners: list[Recording | VerboseLog]) -> None:
    if not (active and listeners):
        extras.forget()
    active[:] = listeners


def publish(note: Note | None, evicted: Sequence[Call] = ()) -> None:
    with lock:
        for listener in active:
            if isinstance(listener, VerboseLog):
                listener.write(note and event_of(note), [each.event("miss") for each in evicted])
            elif note is not None:
                listener._add(note)


@block
def record(*, limit: int | None = DEFAULT_LIMIT) -> Iterator[Recording]:
    """Collects one `Event` for each call that any thread makes during the block.

    Calls beyond `limit` are only totalled. None keeps them all. Reading the events inside the block
    slows the later calls.
    """
    recording = Recording(limit)
    with lock:
        _listen([*active, recording])
    try:
        yield recording
    finally:
        with lock:
            _listen([each for each in active if each is not recording])
