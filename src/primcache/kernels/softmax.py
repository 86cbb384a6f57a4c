"""softmax and log-softmax, with any scale and mask."""

from __future__ import annotations

import math
from typing import NamedTuple

from primcache.core import native, steps
from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import BOOL, FLOAT32, LARGEST, DType
from primcache.core.errors import require
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution, Stage, stage_unless_matching
from primcache.core.primitive import Algorithm, Primitive, threads_for
from primcache.core.steps import NUMBER, RESULT, Onednn, Typed

# For a row with NaN or +inf, oneDNN gives one NaN and zeros, where torch gives all NaN.
_GUARD = Guard(high=LARGEST, flagged=True)
_SERIAL_BELOW = 4096
_SOURCE, _MASK = 0, 2


class Softmax(NamedTuple):
    is_log: bool
    source: Meta
    is_scaled: bool
    mask: Meta | None
    scores: DType
    """Of the masked scores, in which the result's dtype must hold every value."""
    axis: int
    result: Meta
    threads: int

    @property
    def family(self) -> bool:
        return self.is_scaled


def _by_our_kernel(problem: Softmax) -> Solution:
    require(len(problem.result.shape) <= MOST_LOOPS, "too many dimensions")
    stages: list[Stage | None] = [None, None, None]

    def operand(slot: int, meta: Meta) -> Typed:
        if problem.scores.holds(meta.dtype) or (slot, meta.dtype) == (_MASK, BOOL):
            return Typed(slot, meta.dtype)
        stages[slot] = Stage(Meta.dense(meta.shape, problem.scores))
        return Typed(slot, problem.scores)

    step = steps.Softmax(
        operand(_SOURCE, problem.source),
        Typed(NUMBER.slot) if problem.is_scaled else Typed(),
        operand(_MASK, problem.mask) if problem.mask else Typed(),
        Typed(RESULT.slot, problem.result.dtype),
        problem.is_log,
    )
    return Solution(
        Steps(step),
        tuple(stages),
        overwrites=(_SOURCE, _MASK),
        is_sizeless=True,
        axis=problem.axis,
        writes_any_strides=True,
    )


def _by_onednn(problem: Softmax) -> Solution:
    result, axis, mask = problem.result, problem.axis, problem.mask
    shape, dtype = result.shape or (1,), result.dtype
    if problem.is_scaled or mask:
        require(problem.source.dtype == dtype, "oneDNN would round the scores otherwise")
    outer, size, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    threads = threads_for(result.numel, problem.threads, _SERIAL_BELOW)
    algorithm = Algorithm("softmax_log" if problem.is_log else "softmax_accurate")

    def along_second_of(*sizes: int) -> Primitive:
        data = Meta.dense(sizes, dtype)
        return Primitive("softmax", threads, data, data, algorithm=algorithm)

    softmax, layout = along_second_of(outer * inner, size), result
    if inner != 1 and size != 1:
        middle = along_second_of(outer, size, inner)
        if native.implementation(middle):
            softmax = middle
        else:  # before 3.13, only reference code takes a middle axis
            layout = Meta.dense(shape, dtype, sorted(range(len(shape)), key=axis.__eq__))

    plan, flat = Steps(), Meta.dense((result.numel,), dtype)
    scores = plan.slot(_SOURCE, softmax.source)
    if problem.is_scaled or mask:
        source, scores = scores, plan.scratch(flat.span)
        for name, second, place in (
            ("binary_mul", problem.is_scaled and Meta.dense((1,), FLOAT32), NUMBER),
            ("binary_add", mask and flat, plan.slot(_MASK, mask and flat)),
        ):
            if second:
                binary = Primitive("binary", threads, flat, flat, second, algorithm=Algorithm(name))
                plan.add(Onednn(binary, source, scores, place))
                source = scores
    plan.add(Onednn(softmax, scores, plan.slot(RESULT.slot, softmax.source)))
    plan.guard(scores, flat, _GUARD)

    mask_stage = mask and stage_unless_matching(mask, layout)
    if mask and mask.dtype == BOOL:
        mask_stage = Stage(layout, as_addend=True)
    stages = stage_unless_matching(problem.source, layout), None, mask_stage
    reads_source = not (problem.is_scaled or mask or stages[_SOURCE])
    computed = None if layout is result else layout
    return Solution(plan, stages, computed, overwrites=(_SOURCE,) if reads_source else ())


OURS = Candidate("primcache:softmax", _by_our_kernel)
ONEDNN = Candidate("onednn", _by_onednn)
