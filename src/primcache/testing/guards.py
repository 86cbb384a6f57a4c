"""Assertions on what the cache does during a block."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import NoReturn

from primcache.observe.events import Event
from primcache.observe.extras import packing_clock
from primcache.observe.listeners import Recording, record

_MOST_SHOWN = 5


@contextmanager
def expect_no_misses() -> Iterator[Recording]:
    """Raises AssertionError, with the report, after a block with a miss or a dynamic bypass."""
    with record() as recording:
        yield recording
    totals = recording._totals()
    if missed := totals.count("miss") + totals.outcomes["bypass", "dynamic"]:
        heading = f"expected no cache miss, got {missed} in {totals.calls} calls, first:"
        _fail([heading], recording, lambda each: each.outcome == "miss" or each.reason == "dynamic")


@contextmanager
def expect_warm(
    min_calls: int = 1, build_ms: float = 0.0, fallbacks: Iterable[str] = ()
) -> Iterator[Recording]:
    """Raises AssertionError, with the report, after a block that did not run warm.

    At least `min_calls` calls must run a plan. Building kernels and packing weights may take
    `build_ms` together, under any outcome. A call may fall back only for a reason in `fallbacks`.
    Reading a plain weight, which no warm-up can spare, is part of running a plan.
    """
    allowed = _checked_reasons(fallbacks)
    _check_bounds(min_calls, build_ms)
    # The clock also has the packing that belongs to no call, such as that of freezing.
    start_ms = packing_clock.ms
    with record() as recording:
        yield recording
    pack_ms, totals = packing_clock.ms - start_ms, recording._totals()

    complaints = []
    if (planned := totals.calls - totals.count("fallback")) < min_calls:
        complaints.append(
            f"expected at least {min_calls} of the calls to run a plan, got {planned}"
        )
    if is_cold := totals.create_ms + pack_ms > build_ms:
        complaints.append(
            f"expected at most {build_ms:g} ms of building and packing, got "
            f"{totals.create_ms:.3f} ms of building and {pack_ms:.3f} ms of packing"
        )
    complaints += (
        f"expected no fallback for the reason {reason!r}, got {count}"
        for (outcome, reason), count in totals.outcomes.items()
        if outcome == "fallback" and reason not in allowed
    )

    def is_to_blame(event: Event) -> bool:
        if event.outcome == "fallback":
            return event.reason not in allowed
        return is_cold and event.create_ms + event.pack_ms > 0

    if complaints:
        _fail(complaints, recording, is_to_blame)


def _check_bounds(min_calls: object, build_ms: object) -> None:
    if type(min_calls) is not int or min_calls < 0:
        raise ValueError(f"min_calls must be an integer from 0 up, got {min_calls!r}")
    if not (isinstance(build_ms, Real) and float(build_ms) >= 0):
        raise ValueError(f"build_ms must be a number from 0 up, got {build_ms!r}")


def _checked_reasons(fallbacks: object) -> frozenset[str]:
    if isinstance(fallbacks, Iterable) and not isinstance(fallbacks, str):
        reasons = list(fallbacks)
        if all(isinstance(reason, str) for reason in reasons):
            return frozenset(reasons)
    raise TypeError(
        f"fallbacks must be a collection of reasons, such as ['dtype'], got {fallbacks!r}"
    )


def _fail(
    complaints: list[str], recording: Recording, is_to_blame: Callable[[Event], bool]
) -> NoReturn:
    culprits = map(_describe, list(filter(is_to_blame, recording._kept()))[:_MOST_SHOWN])
    raise AssertionError("\n".join([*complaints, *culprits, "", str(recording.report())]))


def _describe(event: Event) -> str:
    if event.reason is None:
        return f"  {event.op} {event.outcome} at {event.site}: {event.pack_detail}"
    return f"  {event.op} {event.outcome}:{event.reason} at {event.site}: {event.detail}"
