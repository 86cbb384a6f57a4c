"""Assertions on what the cache does during a block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import NoReturn

import numpy as np

from primcache.observe import setbacks
from primcache.observe.blocks import Block, block
from primcache.observe.events import FALLBACK_REASONS, Event
from primcache.observe.extras import packing_clock
from primcache.observe.listeners import Recording, record
from primcache.observe.text import printable
from primcache.pytorch import compat

_MOST_SHOWN = 5
_CURE_FOR_TRACES = (
    "Warm up with such inputs too, in the same grad mode, and compile with dynamic=True. A size of "
    "1 needs a trace of its own. TORCH_LOGS=recompiles says why an earlier trace did not hold."
)
_CURE_FOR_GRADIENTS = (
    "Serve under torch.inference_mode(), which each thread must enter for itself. If the block "
    "trains on purpose, pass gradients=True."
)
_CURE_FOR_REPAIRS = (
    "Each was computed twice. Keep NaN, infinities and extreme magnitudes out of the operands, or "
    "allow more with repairs=."
)


@block
def expect_no_misses() -> Iterator[Recording]:
    """Raises AssertionError, with the report, after a block with a miss or a dynamic bypass."""
    with record() as recording:
        yield recording
    totals = recording._totals()
    if missed := totals.count("miss") + totals.outcomes["bypass", "dynamic"]:
        heading = f"expected no cache miss, got {missed} in {totals.calls} calls, first:"
        _fail([heading], recording, lambda each: each.outcome == "miss" or each.reason == "dynamic")


def expect_warm(
    min_calls: int = 1,
    build_ms: float = 0.0,
    fallbacks: Iterable[str] = (),
    *,
    repairs: int = 1,
    gradients: bool = False,
) -> Block[Recording]:
    """Raises AssertionError, with the cause and the report, after a block that did not run warm.

    At least `min_calls` calls must run a plan. Building kernels and packing weights may take
    `build_ms` together, under any outcome. A call may fall back only for a reason in `fallbacks`,
    and torch may recompute the special values of `repairs` calls. Dynamo may trace nothing. Unless
    `gradients` is true, no layer of a model may leave its weight unpacked for autograd's sake.
    Reading a plain weight, which no warm-up can spare, is part of running a plan.
    """
    _check_count("min_calls", min_calls)
    _check_count("repairs", repairs)
    if not (isinstance(build_ms, Real) and float(build_ms) >= 0):
        raise ValueError(f"build_ms must be a number from 0 up, got {build_ms!r}")
    if not isinstance(gradients, bool | np.bool_):
        raise TypeError(f"gradients must be True or False, got {gradients!r}")
    return _expect_warm(min_calls, build_ms, _checked_reasons(fallbacks), repairs, gradients)


@block
def _expect_warm(
    min_calls: int, build_ms: float, allowed: frozenset[str], repairs: int, gradients: bool
) -> Iterator[Recording]:
    # The clock also has the packing that belongs to no call, such as that of freezing.
    start_ms, graphs = packing_clock.ms, compat.count_dynamo_graphs()
    with record() as recording, setbacks.counted() as seen:
        yield recording
    pack_ms, totals = packing_clock.ms - start_ms, recording._totals()

    complaints = []
    if (planned := totals.calls - totals.count("fallback")) < min_calls:
        complaints.append(
            f"expected at least {min_calls} of the calls to run a plan, got {planned}"
        )
    # Our own backend says where each trace was. Of another's, there is only Dynamo's count.
    if traces := max(seen["trace"].total(), compat.count_dynamo_graphs() - graphs):
        heading = f"expected no new trace by Dynamo, got {traces}."
        complaints += _listed(f"{heading} {_CURE_FOR_TRACES}", seen["trace"])
    if (unpacked := seen["gradient"]) and not gradients:
        heading = "expected packed weights, got layers that gradients keep unpacked."
        complaints += _listed(f"{heading} {_CURE_FOR_GRADIENTS}", unpacked)
    if is_cold := totals.create_ms + pack_ms > build_ms:
        complaints.append(
            f"expected at most {build_ms:g} ms of building and packing, got "
            f"{totals.create_ms:.3f} ms of building and {pack_ms:.3f} ms of packing. Make the same "
            "calls first, within primcache.warming_up()."
        )
    if has_many_repairs := totals.repairs > repairs:
        complaints.append(
            f"expected at most {repairs} of the calls to be repaired, got {totals.repairs}. "
            + _CURE_FOR_REPAIRS
        )
    complaints += (
        f"expected no fallback for the reason {reason!r}, got {count}"
        for (outcome, reason), count in totals.outcomes.items()
        if outcome == "fallback" and reason not in allowed
    )

    def is_to_blame(event: Event) -> bool:
        if event.outcome == "fallback":
            return event.reason not in allowed
        if has_many_repairs and event.repair_ms:
            return True
        return is_cold and event.create_ms + event.pack_ms > 0

    if complaints:
        _fail(complaints, recording, is_to_blame)


def _check_count(name: str, count: object) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 0:
        raise ValueError(f"{name} must be an integer from 0 up, got {count!r}")


def _checked_reasons(fallbacks: Iterable[str]) -> frozenset[str]:
    is_collection = isinstance(fallbacks, Iterable) and not isinstance(fallbacks, str)
    reasons = list(fallbacks) if is_collection else []
    if not (is_collection and all(isinstance(reason, str) for reason in reasons)):
        raise TypeError(
            f"fallbacks must be a collection of reasons, such as ['dtype'], got {fallbacks!r}"
        )
    if unknown := [reason for reason in reasons if reason not in FALLBACK_REASONS]:
        raise ValueError(
            f"fallbacks must have reasons among {', '.join(FALLBACK_REASONS)}, got {unknown[0]!r}"
        )
    return frozenset(reasons)


def _listed(heading: str, places: Counter[str]) -> list[str]:
    return [heading, *(f"  at {place}" for place, _ in places.most_common(_MOST_SHOWN))]


def _fail(
    complaints: list[str], recording: Recording, is_to_blame: Callable[[Event], bool]
) -> NoReturn:
    culprits = map(_describe, list(filter(is_to_blame, recording._kept()))[:_MOST_SHOWN])
    lines = map(printable, [*complaints, *culprits])
    raise AssertionError("\n".join([*lines, "", str(recording.report())]))


def _describe(event: Event) -> str:
    outcome = f"{event.outcome}:{event.reason}" if event.reason else event.outcome
    causes = event.detail, event.pack_detail, "repaired" if event.repair_ms else ""
    return f"  {event.op} {outcome} at {event.site}: {'; '.join(filter(None, causes))}"
