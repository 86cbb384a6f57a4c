"""Layer norm, by a sizeless kernel of our own or by oneDNN."""

from __future__ import annotations

import math
from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.errors import require
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution, Stage, stage_unless_matching
from primcache.core.primitive import SERIAL_ELEMENTS, Primitive, threads_for
from primcache.core.steps import ABSENT, RESULT, CheckMoments, Moments, Onednn, Place, Typed

_MOST_SUMMED_BY_ONEDNN = 1024
"""It adds up a row in float32, with an error that grows in step with the row's length."""


class LayerNorm(NamedTuple):
    source: Meta
    weight: Meta | None
    bias: Meta | None
    shape: Dims
    """The last dimensions, over which it normalises."""
    epsilon: float
    result: Meta
    threads: int

    @property
    def family(self) -> None:
        return None


def rows_stage(source: Meta, shape: Dims) -> Stage | None:
    """The copy that our norms need, unless the last dimensions, `shape`, have no gaps."""
    row = Meta(shape, source.strides[-len(shape) :], source.dtype)
    has_rows = row.is_dense_in(range(len(shape)))
    return None if has_rows else Stage(Meta.dense(source.shape, source.dtype))


def _by_our_kernel(problem: LayerNorm) -> Solution:
    require(len(problem.result.shape) <= MOST_LOOPS, "too many dimensions")
    source, weight, bias, shape, epsilon, *_ = problem
    row = Meta.dense(shape, (weight or bias or source).dtype)
    places = Place(1) if weight else ABSENT, Place(2) if bias else ABSENT
    step = steps.LayerNorm(Typed(0, source.dtype), *places, row.dtype, epsilon)
    parameters = (meta and stage_unless_matching(meta, row) for meta in (weight, bias))
    return Solution(
        Steps(step),
        (rows_stage(source, shape), *parameters),
        is_sizeless=True,
        axis=len(source.shape) - len(shape),
        fixed_dims=len(shape),
    )


def _by_onednn(problem: LayerNorm) -> Solution:
    source, weight, bias, shape, epsilon, result, threads = problem
    rows, columns = math.prod(source.shape[: -len(shape)]), math.prod(shape)
    data, row = Meta.dense((rows, columns), source.dtype), Meta.dense((columns,), FLOAT32)
    threads = threads_for(source.numel, threads, SERIAL_ELEMENTS)
    scale, shift = weight and row, bias and row
    norm = Primitive("layer_norm", threads, data, data, scale, shift, epsilon=epsilon)
    plan = Steps()
    moments = plan.scratch(2 * rows * FLOAT32.itemsize)
    places = plan.slot(0, data), plan.slot(RESULT.slot, data)
    if columns > _MOST_SUMMED_BY_ONEDNN:
        norm = norm._replace(reads_moments=True)
        plan.add(Moments(source.dtype, places[0], moments, rows, columns))
    plan.add(Onednn(norm, *places, plan.slot(1, scale), plan.slot(2, shift), moments=moments))
    # A float32 mean is too coarse for a row that lies far from zero.
    plan.add(CheckMoments(moments, rows, epsilon))
    wide = (
        meta and stage_unless_matching(meta, Meta.dense(meta.shape, FLOAT32))
        for meta in (weight, bias)
    )
    return Solution(plan, (stage_unless_matching(source, result), *wide))


OURS = Candidate("primcache:layer_norm", _by_our_kernel)
ONEDNN = Candidate("onednn", _by_onednn)
