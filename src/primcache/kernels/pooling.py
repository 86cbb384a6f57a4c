"""Max pooling of float32 images."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import LARGEST
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import Candidate, Solution, stage_unless_matching
from primcache.core.primitive import SERIAL_ELEMENTS, Primitive, threads_for
from primcache.core.steps import RESULT, Onednn

# oneDNN drops a NaN, and starts each maximum from the lowest finite number.
_GUARD = Guard(low=-LARGEST)


class MaxPool(NamedTuple):
    source: Meta
    window: Dims
    stride: Dims
    padding: Dims
    result: Meta
    threads: int

    @property
    def family(self) -> int:
        return self.source.shape[1]


def _channels_last(meta: Meta) -> Meta:
    return Meta.dense(meta.shape, meta.dtype, channels_last_order(4))


def is_channels_first(problem: MaxPool) -> bool:
    return not problem.source.matches(_channels_last(problem.source))


def _by_onednn(problem: MaxPool) -> Solution:
    source, result = _channels_last(problem.source), _channels_last(problem.result)
    pooling = Primitive(
        "max_pool",
        threads_for(source.numel, problem.threads, SERIAL_ELEMENTS),
        source,
        result,
        window=problem.window,
        strides=problem.stride,
        dilations=(1, 1),
        pad_before=problem.padding,
        pad_after=problem.padding,
    )
    steps = Steps()
    place = steps.slot(0, source)
    steps.add(Onednn(pooling, place, steps.slot(RESULT.slot, result)))
    steps.guard(place, source, _GUARD)
    computed = None if result.matches(problem.result) else result
    return Solution(steps, (stage_unless_matching(problem.source, source),), computed)


ONEDNN = Candidate("onednn", _by_onednn)
