"""16-bit operands through float32 kernels: widened on the way in, and rounded once on the way out.

This serves the processors on which oneDNN has no fast code for a 16-bit type, and the convolutions
whose weights alone are stored in one.
"""

from __future__ import annotations

from typing import Any

from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32, HALVES, DType
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution, stored_dtype
from primcache.core.steps import RESULT, Convert, Place, Step

_WEIGHT = 1
"""The slot of the one operand that may be packed."""


def widened(candidate: Candidate) -> Candidate:
    """What `candidate` does for a problem's float32 form, between conversions."""

    def solve(problem: Any) -> Solution:
        return _converted(problem, candidate.solve(_in_float32(problem)))

    return Candidate("primcache:widened", solve)


def _in_float32(value: Any) -> Any:
    """A problem, or any part of one, with float32 for every 16-bit type."""
    if isinstance(value, DType):
        return FLOAT32 if value in HALVES else value
    if isinstance(value, tuple):
        parts = map(_in_float32, value)
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return value


def _converted(problem: Any, wide: Solution) -> Solution:
    steps, format = Steps(), wide.format
    steps.watch, steps.scratch_bytes = wide.steps.watch, wide.steps.scratch_bytes
    if format:
        format = format._replace(narrowed=stored_dtype(problem))

    copies: dict[int, Place] = {}
    last: list[Step] = []
    for slot, meta in sorted(wide.steps.slots.items()):
        dtype = problem.result.dtype
        if format and slot == _WEIGHT:
            dtype, meta = stored_dtype(problem), Meta.dense((format.laid_out_bytes // 4,), FLOAT32)
        is_staged = slot < len(wide.stages) and wide.stages[slot]
        if is_staged or dtype not in HALVES:
            steps.slot(slot, meta)
            continue
        narrow = steps.slot(slot, meta._replace(dtype=dtype)), dtype
        copy = copies[slot] = steps.scratch(meta.span)
        count = meta.span // FLOAT32.itemsize
        if slot == RESULT.slot:
            last.append(Convert(copy, FLOAT32, *narrow, count))
        else:
            steps.add(Convert(*narrow, copy, FLOAT32, count))

    def moved(field: Any) -> Any:
        is_moved = isinstance(field, Place) and field.slot in copies
        return copies[field.slot].after(field.offset) if is_moved else field

    steps.items += [*(type(step)(*map(moved, step)) for step in wide.steps.items), *last]
    steps.scans = [(moved(place), meta, guard) for place, meta, guard in wide.steps.scans]
    return Solution(steps, wide.stages, format=format)
