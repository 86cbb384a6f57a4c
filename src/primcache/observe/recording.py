"""The calls of a `record` block: cheap notes that become events when they are read."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any

from primcache.observe.calls import Call
from primcache.observe.events import Event, Outcome, Totals
from primcache.observe.extras import Extra

if TYPE_CHECKING:
    from primcache.report import Report

DEFAULT_LIMIT = 100_000

Why = str | Callable[[], tuple[str, str]]
"""A detail, or the way to work out a reason and its detail."""
Note = tuple[
    Call | Callable[[], Call], Outcome, str | None, Why, str, float, float, int, Extra, Extra
]
"""A call or the way to describe it, then its outcome, reason, why, site, create_ms, exec_ms,
evictions, packing and repair."""

lock: threading.RLock = threading.RLock()
"""Guards every listener."""


def event_of(note: Note) -> Event:
    call, outcome, reason, why, site, create_ms, exec_ms, evictions, packing, repair = note
    call = call if isinstance(call, Call) else call()
    if not isinstance(why, str):
        cause, why = why()
        reason = reason or cause
    return call.event(
        outcome, reason, why, site, create_ms, exec_ms, evictions, *packing, repair.ms
    )


class Recording:
    """The calls of every thread during a `record` block.

    It keeps `limit` events. Calls that find it full are only added to the totals in `omitted`.
    """

    def __init__(self, limit: int | None = DEFAULT_LIMIT) -> None:
        is_count = isinstance(limit, Integral) and not isinstance(limit, bool)
        if limit is not None and not (is_count and limit >= 0):
            raise ValueError(f"limit must be an integer from 0 up, or None, got {limit!r}")
        self.limit = limit if limit is None else int(limit)
        self.omitted = Totals()
        self._notes: list[Note] = []
        self._events: list[Event] | None = None
        """Once a caller may hold this list, calls must go straight into it."""

    @property
    def events(self) -> list[Event]:
        """One for each call, in order. Warns if calls were omitted."""
        if self.omitted.calls:
            warnings.warn(
                f"the recording is full, and has no events for {self.omitted.calls:,} calls: "
                f"expected at most {self.limit:,}. record(limit=None) keeps all",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._kept()

    @events.setter
    def events(self, events: list[Event]) -> None:
        with lock:
            self._events, self._notes, self.omitted = events, [], Totals()

    def report(self) -> Report:
        """What the calls add up to, with advice."""
        from primcache.report import from_events

        with lock:
            events, omitted = list(self._kept()), self.omitted.copy()
        return from_events(events, omitted)

    def _kept(self) -> list[Event]:
        with lock:
            if self._events is None:
                self._events, self._notes = list(map(event_of, self._notes)), []
            return self._events

    def _add(self, note: Note) -> None:
        kept = self._notes if self._events is None else self._events
        if self.limit is not None and len(kept) >= self.limit:
            _, outcome, reason, _, _, create_ms, exec_ms, evictions, packing, repair = note
            self.omitted.add(outcome, reason, create_ms, exec_ms, evictions, packing.ms, repair.ms)
        elif self._events is None:
            self._notes.append(note)
        else:
            self._events.append(event_of(note))

    def _totals(self) -> Totals:
        """Of all calls, kept or omitted. A miss that was omitted may lack its reason."""
        with lock:
            totals = self.omitted.copy()
            for each in self._kept():
                times = each.create_ms, each.exec_ms, each.evictions, each.pack_ms, each.repair_ms
                totals.add(each.outcome, each.reason, *times)
        return totals

    def __getstate__(self) -> dict[str, Any]:
        return {"events": self._kept(), "limit": self.limit, "omitted": self.omitted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.events = state["events"]
        self.limit, self.omitted = state.get("limit"), state.get("omitted", Totals())
