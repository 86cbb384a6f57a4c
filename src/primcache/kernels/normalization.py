"""Layer norm."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core.dtypes import FLOAT32
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution, stage_unless_matching
from primcache.core.steps import RESULT, CheckMoments, Moments, Onednn, Primitive, Steps
from primcache.kernels import processor

_MOST_SUMMED_BY_ONEDNN = 1024
"""It adds up a row in float32, with an error that grows in step with the row's length."""


class LayerNorm(NamedTuple):
    source: Meta
    weight: Meta | None
    bias: Meta | None
    rows: int
    columns: int
    epsilon: float
    result: Meta
    threads: int

    @property
    def family(self) -> None:
        return None


def _by_onednn(problem: LayerNorm) -> Solution:
    source, weight, bias, rows, columns, epsilon, result, threads = problem
    data, row = Meta.dense((rows, columns), source.dtype), Meta.dense((columns,), FLOAT32)
    threads = processor.threads_for(source.numel, threads, processor.SERIAL_ELEMENTS)
    scale, shift = weight and row, bias and row
    norm = Primitive("layer_norm", threads, data, data, scale, shift, epsilon=epsilon)
    steps = Steps()
    moments = steps.scratch(2 * rows * FLOAT32.itemsize)
    places = steps.slot(0, data), steps.slot(RESULT.slot, data)
    if columns > _MOST_SUMMED_BY_ONEDNN:
        isa, norm = processor.isa(), norm._replace(reads_moments=True)
        steps.add(Moments(isa, threads, source.dtype, places[0], moments, rows, columns))
    steps.add(Onednn(norm, *places, steps.slot(1, scale), steps.slot(2, shift), moments=moments))
    # A float32 mean is too coarse for a row that lies far from zero.
    steps.add(CheckMoments(moments, rows, epsilon))
    wide = (
        meta and stage_unless_matching(meta, Meta.dense(meta.shape, FLOAT32))
        for meta in (weight, bias)
    )
    return Solution(steps, (stage_unless_matching(source, result), *wide))


CANDIDATES = (Candidate("onednn", _by_onednn),)
